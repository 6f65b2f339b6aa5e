//! Which layers to mute and how far, without wrecking the model.
//!
//! The *damage* of a muting is how much it raises the NLL of the model's own greedy answers to
//! training rows with their context. The NLL of gold answers would mostly measure their terse form.

use anyhow::{Result, ensure};
use itertools::Itertools;
use rand::seq::IteratorRandom;
use serde::{Deserialize, Serialize};

use crate::data::example::Exchange;
use crate::data::statistics::random;
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::muting::Muting;
use crate::model::responses::{Reader, Reading, Responses};
use crate::model::rule;
use crate::progress::{self, note};
use crate::run::limits::TOO_FEW_CANDIDATES;
use crate::run::recipe::{Place, Recipe, Rule};
use crate::stages::job::Job;
use crate::stages::workshop::Respondent;
use crate::team;

/// The rows that damage is measured on.
const ROWS: usize = 48;
/// A layer whose silence alone does this much damage is no candidate.
const WRECKED: f64 = 1.0;

#[derive(Serialize, Deserialize)]
pub struct Choice {
    #[serde(flatten)]
    pub muting: Muting,
    pub reason: String,
    /// The layers that could have been chosen.
    pub candidates: Vec<usize>,
    pub passed_over: Vec<usize>,
}

impl Choice {
    /// The layers that other gaps would give.
    pub fn again(&self, gap: &[f64]) -> Vec<usize> {
        by_gap(self.candidates.iter().copied(), gap).take(self.muting.layers.len()).collect()
    }
}

fn by_gap(layers: impl Iterator<Item = usize>, gap: &[f64]) -> impl Iterator<Item = usize> {
    layers.sorted_by(|&a, &b| gap[b].total_cmp(&gap[a]))
}

pub fn needs_gaps(recipe: &Recipe) -> bool {
    recipe.mute.layers.is_none() && given(recipe).is_none()
}

/// The choice where the recipe leaves nothing open, which needs no model.
fn given(recipe: &Recipe) -> Option<Choice> {
    let layers = recipe.mute.layers.clone().or((recipe.mute.count == Some(0)).then(Vec::new))?;
    let lambda = recipe.mute.lambda.or(layers.is_empty().then_some(1.0))?;
    let reason = "the recipe says so".into();
    Some(Choice {
        candidates: layers.clone(),
        muting: Muting::of_ffns(layers, lambda),
        reason,
        passed_over: Vec::new(),
    })
}

/// `gap` may be empty if the recipe gives the layers. N and λ are chosen for FFNs where they were
/// located, whatever the recipe's part and place, so that an ablation changes one thing.
pub fn choose<B: Kernels>(job: &Job, base: &Respondent<B>, gap: &[f64]) -> Result<Choice> {
    let Recipe { mute, locate, eval, seed, .. } = &job.recipe;
    let measured = || {
        let prompts =
            job.sample.iter().take(ROWS).map(|&index| job.examples[index].open().prompt).collect_vec();
        let own = base.tokens(&prompts, &rule::Rule::default(), eval.max_new_tokens, "Answering unmuted")?;
        let own =
            own.into_iter().map(|tokens| job.base.chat.closed(tokens, eval.max_new_tokens)).collect_vec();
        let exchanges =
            prompts.iter().zip(&own).map(|(prompt, response)| Exchange { prompt, response }).collect_vec();
        let inputs = (&exchanges, gap, locate, &mute.layers, mute.count, mute.lambda, mute.tolerance);
        base.remember("choice", inputs, |decoder| measure(job, decoder, &exchanges, gap))
    };
    let mut choice = given(&job.recipe).map_or_else(measured, Ok)?;
    let (all, count) = (job.base.config.layers, choice.muting.layers.len());
    choice.muting.part = mute.part;
    choice.muting.layers = match mute.place {
        Place::Located => return Ok(choice),
        Place::Bottom => (0..count).collect(),
        Place::Middle => ((all - count) / 2..).take(count).collect(),
        Place::Random => {
            (0..all).sample(&mut random(*seed, "muted layers"), count).into_iter().sorted().collect()
        }
    };
    Ok(Choice { reason: "`mute.place` puts as many layers there as were located".into(), ..choice })
}

/// `own` are the model's answers that damage is measured on.
fn measure<B: Kernels>(job: &Job, decoder: &Decoder<B>, own: &[Exchange], gap: &[f64]) -> Result<Choice> {
    let (settings, band) = (&job.recipe.mute, job.recipe.locate.candidates(decoder.config.layers));
    let first = settings.layers.iter().flatten().copied().min().unwrap_or(band.start);
    let gauge = Gauge::new(decoder, own, first);
    let (ranked, passed_over) = match &settings.layers {
        Some(layers) => (layers.clone(), Vec::new()),
        // The paper mutes a quarter of the layers.
        None => screen(
            &job.recipe,
            &gauge,
            by_gap(band.clone(), gap),
            settings.count.unwrap_or((gap.len() / 4).max(1)),
        )?,
    };
    let candidates = settings
        .layers
        .clone()
        .unwrap_or_else(|| band.filter(|layer| !passed_over.contains(layer)).collect());

    // From the strongest to the gentlest: λ rises first, since many layers a little cost less than few a lot.
    let lambdas = settings
        .lambda
        .map_or_else(|| (0..10).map(|tenths| f64::from(tenths) / 10.0).collect(), |lambda| vec![lambda]);
    let count_is_open = settings.layers.is_none() && settings.count.is_none();
    let fewer =
        (0..ranked.len()).rev().filter(|_| count_is_open).map(|count| (count, lambdas[lambdas.len() - 1]));
    let ladder = lambdas.iter().map(|&lambda| (ranked.len(), lambda)).chain(fewer);
    let ladder = ladder
        .map(|(count, lambda)| Muting::of_ffns(ranked[..count].iter().copied().sorted().collect(), lambda))
        .collect_vec();

    let mut damages = std::collections::HashMap::new();
    let mut damage =
        |muting: &Muting| *damages.entry(muting.to_string()).or_insert_with(|| gauge.damage(muting));
    let rung = ladder.partition_point(|muting| damage(muting) > settings.tolerance).min(ladder.len() - 1);
    let (muting, limit) = (ladder[rung].clone(), settings.tolerance);
    let own = damage(&muting);
    let mut reason = format!("it raises the NLL of the model's own answers by {own:.3}, ");
    reason += &match rung.checked_sub(1).map(|stronger| &ladder[stronger]) {
        _ if own > limit => format!("past the tolerance of {limit}, but the recipe allows nothing gentler"),
        None => format!("within the tolerance of {limit}"),
        Some(stronger) => {
            let (count, lambda, damage) = (stronger.layers.len(), stronger.lambda, damage(stronger));
            format!(
                "within the tolerance of {limit}; the next stronger, N = {count} at λ = {lambda}, raises it by {damage:.3}"
            )
        }
    };
    Ok(Choice { muting, reason, candidates, passed_over })
}

/// The first `count` of `ranked` that the model can do without, and those passed over on the way.
fn screen<B: Kernels>(
    recipe: &Recipe,
    gauge: &Gauge<B>,
    ranked: impl Iterator<Item = usize>,
    count: usize,
) -> Result<(Vec<usize>, Vec<usize>)> {
    let task = progress::task("Trying layers", count, "layers");
    let mut passed_over = Vec::new();
    let is_safe = |&layer: &usize| {
        let alone = Muting::of_ffns(vec![layer], recipe.mute.lambda.unwrap_or(0.0));
        let damage = if recipe.locate.rule == Rule::Safe { gauge.damage(&alone) } else { 0.0 };
        if damage > WRECKED {
            note(format!(
                "Passing over layer {layer}: muting it alone raises the NLL of the model's own answers by {damage:.2}"
            ));
            passed_over.push(layer);
        }
        damage <= WRECKED
    };
    let chosen = ranked.filter(is_safe).take(count).inspect(|_| task.advance(1)).collect_vec();
    ensure!(
        recipe.mute.count.is_none_or(|count| count == chosen.len()),
        "only {} of the candidates can be muted safely; {TOO_FEW_CANDIDATES}",
        chosen.len()
    );
    Ok((chosen, passed_over))
}

struct Gauge<'a, B: Kernels> {
    decoder: &'a Decoder<B>,
    readers: Vec<Reader<B>>,
    rows: usize,
    unmuted: f64,
}

impl<'a, B: Kernels> Gauge<'a, B> {
    /// For mutings of layers from `first` on.
    fn new(decoder: &'a Decoder<B>, own: &[Exchange], first: usize) -> Self {
        let readers = Responses::batches(decoder, own, Reading::Before)
            .map(|(_, responses)| Reader::new(decoder, responses, first));
        let gauge = Self { decoder, readers: readers.collect(), rows: own.len(), unmuted: 0.0 };
        Self { unmuted: gauge.damage(&Muting::default()), ..gauge }
    }

    fn damage(&self, muting: &Muting) -> f64 {
        let muted = self.decoder.muted(muting);
        let nll =
            team::total(self.readers.iter().flat_map(|reader| reader.nll(&muted)).sum()) / self.rows as f64;
        if nll.is_nan() { f64::INFINITY } else { nll - self.unmuted }
    }
}
