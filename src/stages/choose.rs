//! Stage 3: which layers to mute and how far, without wrecking the model.
//!
//! The *damage* of a muting is how much it raises the NLL of the model's own greedy answers to
//! training rows with their context. The NLL of gold answers would mostly measure their terse form.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::job::Job;
use crate::data::example::Exchange;
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::generate::{Generation, Sampling};
use crate::model::muting::Muting;
use crate::model::responses::{Reader, Reading, Responses};
use crate::progress::{self, note};
use crate::run::recipe::{Recipe, Rule};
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

fn band(recipe: &Recipe, layers: usize) -> Range<usize> {
    let [start, end] = recipe.locate.band.map(|depth| (depth * layers as f64).round() as usize);
    match recipe.locate.rule {
        Rule::Safe => start.min(layers - 1)..end.clamp(start.min(layers - 1) + 1, layers),
        Rule::Unrestricted => 0..layers,
    }
}

const REMEDY: &str = "lower `mute.count`, widen `locate.band`, or set `locate.rule = \"unrestricted\"`";

pub fn check(recipe: &Recipe, layers: usize) -> Result<()> {
    let (band, count) = (band(recipe, layers), recipe.mute.count.unwrap_or(0));
    ensure!(
        count <= band.len(),
        "`mute.count` is {count}, but the candidates are layers {} to {}; {REMEDY}",
        band.start,
        band.end - 1
    );
    Ok(())
}

/// The choice where the recipe leaves nothing open, which needs no model.
pub fn given(recipe: &Recipe) -> Option<Choice> {
    let layers = recipe.mute.layers.clone().or((recipe.mute.count == Some(0)).then(Vec::new))?;
    let lambda = recipe.mute.lambda.or(layers.is_empty().then_some(1.0))?;
    let reason = "the recipe says so".into();
    Some(Choice {
        candidates: layers.clone(),
        muting: Muting { layers, lambda },
        reason,
        passed_over: Vec::new(),
    })
}

/// `gap` may be empty if the recipe gives the layers.
pub fn choose<B: Kernels>(job: &Job, decoder: &Decoder<B>, gap: &[f64]) -> Result<Choice> {
    if let Some(choice) = given(&job.recipe) {
        return Ok(choice);
    }
    let (settings, band) = (&job.recipe.mute, band(&job.recipe, decoder.config.layers));
    let first = settings.layers.iter().flatten().copied().min().unwrap_or(band.start);
    let gauge = Gauge::new(job, decoder, first)?;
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
        .map(|(count, lambda)| Muting { layers: ranked[..count].iter().copied().sorted().collect(), lambda })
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
        let alone = Muting { layers: vec![layer], lambda: recipe.mute.lambda.unwrap_or(0.0) };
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
        "only {} of the candidates can be muted safely; {REMEDY}",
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
    fn new(job: &Job, decoder: &'a Decoder<B>, first: usize) -> Result<Self> {
        let prompts =
            job.sample.iter().take(ROWS).map(|(index, _)| job.examples[*index].open().prompt).collect_vec();
        let (chat, max_new_tokens) = (&job.base.chat, job.recipe.eval.max_new_tokens);
        let task = progress::task("Answering unmuted", prompts.len(), "answers");
        let mut own = Generation { max_new_tokens, stops: &chat.stops, task: &*task }.run(
            decoder,
            &prompts,
            &Sampling::default(),
        )?;
        own.iter_mut()
            .filter(|tokens| tokens.len() < max_new_tokens)
            .for_each(|tokens| tokens.push(chat.closing));
        let exchanges =
            prompts.iter().zip(&own).map(|(prompt, response)| Exchange { prompt, response }).collect_vec();
        let batches = Responses::batches(decoder, &exchanges, Reading::Before);
        let readers = batches.map(|(_, responses)| Reader::new(decoder, responses, first)).collect_vec();
        Ok(Self {
            decoder,
            unmuted: team::total(readers.iter().map(|reader| reader.total_nll(decoder)).sum()),
            readers,
            rows: own.len(),
        })
    }

    fn damage(&self, muting: &Muting) -> f64 {
        let muted = self.decoder.muted(muting);
        let rise =
            team::total(self.readers.iter().map(|reader| reader.total_nll(&muted)).sum()) - self.unmuted;
        if rise.is_nan() { f64::INFINITY } else { rise / self.rows as f64 }
    }
}
