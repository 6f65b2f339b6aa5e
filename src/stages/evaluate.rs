//! Stage 5: the model's answers, and their scores.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

use crate::data::chat::Chat;
use crate::data::example::Encoder;
use crate::data::row::Needs;
use crate::data::score::{Metrics, Scoring, Verdict, percentages, words};
use crate::data::source::{self, Set};
use crate::kernels::Kernels;
use crate::model::config::Config;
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
    prompts: &[impl AsRef<[u32]>],
    decoding: Decoding,
    task: &str,
) -> Result<Vec<String>> {
    let task = progress::task(task, prompts.len(), "answers");
    let generation = Generation { max_new_tokens: decoding.max_new_tokens, stops: &chat.stops, task: &*task };
    generation
        .run(decoder, &prompts.iter().map(AsRef::as_ref).collect_vec(), &decoding.sampling)?
        .iter()
        .map(|tokens| chat.text(tokens))
        .collect()
}

/// The prompts of all sets' rows, each leaving room for `new` tokens.
pub fn prompts(
    encoder: Encoder,
    config: &Config,
    sets: &[Set],
    method: Method,
    new: usize,
) -> Result<Vec<Vec<u32>>> {
    let positions = config.max_positions;
    ensure!(
        new < positions,
        "{new} new tokens leave no room for a prompt in the model's {positions}; ask for fewer"
    );
    let mut prompts = Vec::new();
    for set in sets {
        let fitted = set.rows.par_iter().enumerate().map(|(index, row)| {
            let context = (method == Method::Vanilla).then_some(row.context.as_str());
            let too_long = || {
                format!(
                    "{}, row {}: the question is too long for the model's {positions} tokens",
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
    Ok(prompts.into_iter().map(|prompt| prompt.tokens).collect())
}

/// The sets with these answers as their rows' `prediction`.
pub fn with_predictions(mut sets: Vec<Set>, answers: Vec<String>) -> Vec<Set> {
    for (row, answer) in sets.iter_mut().flat_map(|set| &mut set.rows).zip_eq(answers) {
        row.fields.insert("prediction".into(), answer.into());
    }
    sets
}

pub fn verdicts(set: &Set, scoring: Scoring) -> Vec<Verdict> {
    set.rows.par_iter().map(|row| scoring.judge(row, &row.prediction().unwrap_or_default())).collect()
}

pub fn score(set: &Set, scoring: Scoring) -> Scores {
    if let blank @ 1.. =
        set.rows.iter().filter(|row| row.answers.iter().all(|answer| words(answer).is_empty())).count()
    {
        progress::note(format!(
            "{}: {blank} rows count as wrong, since their gold answers are empty once normalised",
            set.name
        ));
    }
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
    files::check_writable(path.parent().unwrap_or(path))?;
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
