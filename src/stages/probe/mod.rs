//! Where a model takes its answer from: the three instruments of "From RAGs to rich parameters".

mod attention;
pub mod cases;
pub mod summary;
pub mod trace;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::cases::{Cases, Counts, Selection};
use self::trace::Tracing;
use super::open::Model;
use super::workshop::Workshop;
use crate::data::cloze::Cloze;
use crate::data::facts::Fact;
use crate::data::forest::groups;
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::replay::Sequence;
use crate::{progress, team};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Instrument {
    /// Corrupt the subject, and see which restored states bring the answer back
    Trace,
    /// How much the last token takes from the subject and from the attribute
    Contribution,
    /// Block the last token's attention to the subject or to the attribute
    Knockout,
}

/// What an instrument finds on one fact in one setting.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reading {
    /// Of the target, undisturbed.
    pub probability: f64,
    /// Each measure's value at each layer.
    pub curves: BTreeMap<String, Vec<f64>>,
}

/// One model's readings in one setting: one for each fact, where it has that setting.
pub struct Column {
    /// `base` or `tuned`, where there are both.
    pub model: Option<&'static str>,
    pub setting: &'static str,
    pub muted: Vec<usize>,
    pub readings: Vec<Option<Reading>>,
}

/// The `width` layers around each layer, as far as there are any.
fn windows(layers: usize, width: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..layers).map(move |layer| layer.saturating_sub(width / 2)..layers.min(layer + width.div_ceil(2)))
}

fn sequence(cloze: &Cloze, editable: usize) -> Sequence<'_> {
    Sequence { tokens: &cloze.tokens, editable, target: cloze.target }
}

pub struct Study {
    pub cases: Cases,
    pub columns: Vec<Column>,
    /// From when the base model was loaded.
    pub seconds: f64,
}

/// Probes `model`, and first its base model if it has been muted or adapted.
pub fn probe<B: Kernels>(
    workshop: &Workshop<B>,
    model: &Model,
    facts: &[Fact],
    selection: &Selection,
    instrument: Instrument,
    tracing: &Tracing,
) -> Result<Study> {
    let (is_pair, muted) = (!model.is_base(), &model.all_muting().layers);
    let base = workshop.decoder(&if is_pair { model.untuned()? } else { model.clone() })?;
    let started = Instant::now();
    let cases = selection.select(&base, &model.base.chat, facts, is_pair)?;
    let Counts { read, tried, not_known, without_valid_context, probed } = cases.counts;
    progress::note(format!(
        "Facts: {probed} probed; of {tried} tried ({read} read), {not_known} are not known and {without_valid_context} have no valid context"
    ));
    let mut columns = read_all(
        instrument,
        &base,
        &cases,
        tracing,
        is_pair.then_some("base"),
        if is_pair { &[] } else { muted },
    )?;
    drop(base);
    if is_pair {
        columns.extend(read_all(
            instrument,
            &workshop.decoder(model)?,
            &cases,
            tracing,
            Some("tuned"),
            muted,
        )?);
    }
    Ok(Study { cases, columns, seconds: started.elapsed().as_secs_f64() })
}

/// A column for each of the cases' settings.
fn read_all<B: Kernels>(
    instrument: Instrument,
    decoder: &Decoder<B>,
    cases: &Cases,
    tracing: &Tracing,
    model: Option<&'static str>,
    muted: &[usize],
) -> Result<Vec<Column>> {
    let clozes = cases.settings.iter().flat_map(|(_, clozes)| clozes).flatten().collect_vec();
    let task = progress::task(
        &model.map_or("Probing".into(), |model| format!("Probing the {model} model")),
        clozes.len(),
        "prompts",
    );
    let budget = if instrument == Instrument::Trace { 1 } else { decoder.pass_tokens() };
    // Recordings share no prefixes, so each prompt is given a first token of its own.
    let lengths = clozes.iter().zip(0..).map(|(cloze, index)| vec![index; cloze.tokens.len()]).collect_vec();
    let (groups, mut readings) = (groups(&lengths, |_| 0, budget), vec![Reading::default(); clozes.len()]);
    for group in &groups {
        let own = group.iter().map(|&index| clozes[index]).collect_vec();
        let found = match instrument {
            Instrument::Trace => vec![tracing.trace(decoder, own[0])],
            Instrument::Contribution => attention::contributions(decoder, &own),
            Instrument::Knockout => attention::knockouts(decoder, &own),
        };
        let is_finite = |reading: &Reading| {
            reading.curves.values().flatten().chain([&reading.probability]).all(|value| value.is_finite())
        };
        ensure!(
            found.iter().all(is_finite),
            "the model's activations are not finite; check its weights, its adapter and λ"
        );
        group.iter().zip(found).for_each(|(&index, reading)| readings[index] = reading);
        task.advance(group.len() as u64);
    }
    team::pool(&mut readings, &groups.concat(), &*task)?;
    let mut readings = readings.into_iter();
    let column = |(setting, clozes): &(&'static str, Vec<Option<Cloze>>)| Column {
        model,
        setting,
        muted: muted.into(),
        readings: clozes.iter().map(|cloze| cloze.as_ref().and_then(|_| readings.next())).collect(),
    };
    Ok(cases.settings.iter().map(column).collect())
}
