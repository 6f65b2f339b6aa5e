//! A model's answers, and their scores.

pub mod analyse;
pub mod compare;
pub mod findings;
pub mod side_effects;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

use super::workshop::Respondent;
use crate::data::example::{Encoder, Fitted};
use crate::data::prompt::Method;
use crate::data::row::{Row, Set};
use crate::data::score::{Metrics, Scoring, Verdict, percentages, words};
use crate::kernels::{Contrast, Kernels};
use crate::model::config::Config;
use crate::model::rule::Rule;
use crate::{files, progress};

pub const PREDICTIONS: &str = "predictions.jsonl";

/// Rows as they are put to a model.
pub struct Questions {
    prompts: Vec<Vec<u32>>,
    pub rule: Rule,
    max_new_tokens: usize,
}

impl Questions {
    /// Each prompt leaves room for `max_new_tokens`.
    pub fn new(
        encoder: Encoder,
        config: &Config,
        sets: &[Set],
        method: Method,
        max_new_tokens: usize,
    ) -> Result<Self> {
        let positions = config.max_positions;
        ensure!(
            max_new_tokens < positions,
            "{max_new_tokens} new tokens leave no room for a prompt in the model's {positions}; ask for fewer"
        );
        let contrast = match method {
            Method::Cad => Some(Contrast::Cad),
            Method::Adacad => Some(Contrast::AdaCad),
            Method::Coiecd => Some(Contrast::Coiecd),
            _ => None,
        };
        let views = |row: &Row| {
            let fit = |method: Method| {
                let (prompt, question, context) = method.reword(encoder.prompt, &row.question, &row.context);
                Encoder { prompt: &prompt, ..encoder }.fit(
                    question,
                    context.as_deref(),
                    None,
                    positions - max_new_tokens,
                )
            };
            [method]
                .into_iter()
                .chain(contrast.map(|_| Method::ClosedBook))
                .map(fit)
                .collect::<Result<Option<Vec<Fitted>>>>()
        };
        let mut prompts = Vec::new();
        for set in sets {
            let too_long = |index: usize| {
                format!(
                    "{}, row {}: the question is too long for the model's {positions} tokens",
                    set.name,
                    index + 1
                )
            };
            let fitted = set
                .rows
                .par_iter()
                .enumerate()
                .map(|(index, row)| views(row)?.with_context(|| too_long(index)));
            prompts.extend(fitted.collect::<Result<Vec<_>>>()?.into_iter().flatten());
        }
        if let cut @ 1.. = prompts.iter().filter(|prompt| prompt.is_cut).count() {
            progress::note(format!("{cut} contexts cut to fit the model's {positions} tokens"));
        }
        Ok(Self {
            prompts: prompts.into_iter().map(|prompt| prompt.tokens).collect(),
            rule: Rule { contrast, ..Rule::default() },
            max_new_tokens,
        })
    }

    /// The sets that these questions were made from, each row with its `prediction`.
    pub fn ask<B: Kernels>(
        &self,
        respondent: &Respondent<B>,
        mut sets: Vec<Set>,
        task: &str,
    ) -> Result<Vec<Set>> {
        let answers = respondent.answers(&self.prompts, &self.rule, self.max_new_tokens, task)?;
        for (row, answer) in sets.iter_mut().flat_map(|set| &mut set.rows).zip_eq(answers) {
            row.fields.insert("prediction".into(), answer.clone().into());
            row.prediction = answer;
        }
        Ok(sets)
    }
}

#[derive(Serialize)]
pub struct Scores {
    pub name: String,
    pub rows: usize,
    #[serde(flatten)]
    pub metrics: Metrics<Option<f64>>,
}

pub fn verdicts(set: &Set, scoring: Scoring) -> Vec<Verdict> {
    set.rows.par_iter().map(|row| scoring.judge(row, &row.prediction)).collect()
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
