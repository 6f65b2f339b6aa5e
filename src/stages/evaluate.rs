//! Stage 5: the model's answers, and their scores.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

use crate::data::chat::Chat;
use crate::data::example::Encoder;
use crate::data::row::Needs;
use crate::data::score::{Metrics, Scoring, Verdict, percentages};
use crate::data::source::{self, Set};
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::generate::{Generation, Sampling};
use crate::run::folder::{EVAL, IDENTITY};
use crate::{files, progress};

pub const PREDICTIONS: &str = "predictions.jsonl";

#[derive(Clone, Copy)]
pub struct Decoding {
    pub max_new_tokens: usize,
    pub sampling: Sampling,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Method {
    /// The context, then the question
    Vanilla,
    /// The question alone
    ClosedBook,
}

#[derive(Serialize)]
pub struct Scores {
    pub name: String,
    pub rows: usize,
    #[serde(flatten)]
    pub metrics: Metrics<Option<f64>>,
}

pub fn respond<B: Kernels>(
    decoder: &Decoder<B>,
    chat: &Chat,
    prompts: &[&[u32]],
    decoding: Decoding,
    task: &str,
) -> Result<Vec<String>> {
    let task = progress::task(task, prompts.len(), "answers");
    let generation = Generation { max_new_tokens: decoding.max_new_tokens, stops: &chat.stops, task: &*task };
    generation.run(decoder, prompts, &decoding.sampling).iter().map(|tokens| chat.text(tokens)).collect()
}

/// The sets with the model's `prediction` in each row.
pub fn predict<B: Kernels>(
    decoder: &Decoder<B>,
    encoder: Encoder,
    mut sets: Vec<Set>,
    method: Method,
    decoding: Decoding,
    task: &str,
) -> Result<Vec<Set>> {
    let (positions, new) = (decoder.config.max_positions, decoding.max_new_tokens);
    ensure!(
        new < positions,
        "{new} new tokens leave no room for a prompt in the model's {positions}; ask for fewer"
    );
    let mut prompts = Vec::new();
    for set in &sets {
        let fitted = set.rows.par_iter().enumerate().map(|(index, row)| {
            let context = (method == Method::Vanilla).then_some(row.context.as_str());
            let too_long = || {
                format!(
                    "{}, row {}: the question leaves no room in the model's {positions} tokens; shorten it",
                    set.name,
                    index + 1
                )
            };
            encoder.fit(&row.question, context, None, positions - new)?.with_context(too_long)
        });
        prompts.extend(fitted.collect::<Result<Vec<_>>>()?);
    }
    if let cut @ 1.. = prompts.iter().filter(|prompt| prompt.is_cut).count() {
        progress::note(format!("{cut} contexts cut to fit the model's {positions} tokens"));
    }
    let answers = respond(
        decoder,
        encoder.chat,
        &prompts.iter().map(|prompt| prompt.tokens.as_slice()).collect_vec(),
        decoding,
        task,
    )?;
    for (row, answer) in sets.iter_mut().flat_map(|set| &mut set.rows).zip(answers) {
        row.fields.insert("prediction".into(), answer.into());
    }
    Ok(sets)
}

pub fn verdicts(set: &Set, scoring: Scoring) -> Vec<Verdict> {
    set.rows.par_iter().map(|row| scoring.judge(row, &row.prediction().unwrap_or_default())).collect()
}

pub fn score(set: &Set, scoring: Scoring) -> Scores {
    Scores {
        name: set.name.clone(),
        rows: set.rows.len(),
        metrics: percentages(verdicts(set, scoring).iter()),
    }
}

/// The rows of all sets in their order, as their files have them, with their predictions.
pub fn write_predictions(path: &Path, sets: &[Set]) -> Result<()> {
    files::write_json_lines(path, sets.iter().flat_map(|set| &set.rows).map(|row| &row.fields))
}

/// Refuses, before any work is done, a place for predictions that cannot be written or holds other data.
pub fn check_destination(path: &Path, inputs: &[String]) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let writable = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    writable.with_context(|| format!("cannot write to {}", folder.display()))?;
    let Ok(existing) = path.canonicalize() else { return Ok(()) };
    let is_input =
        inputs.iter().any(|input| Path::new(input).canonicalize().is_ok_and(|input| input == existing));
    let is_a_runs = existing
        .ancestors()
        .nth(2)
        .is_some_and(|run| run.join(IDENTITY).exists() && existing.starts_with(run.join(EVAL)));
    let is_earlier_output =
        || source::read(&[path.display().to_string()], Some(1), Needs::Prediction).is_ok();
    ensure!(
        !is_input && !is_a_runs && is_earlier_output(),
        "{} holds data that would be lost; give another --out",
        path.display()
    );
    Ok(())
}
