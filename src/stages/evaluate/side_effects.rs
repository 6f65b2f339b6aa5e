//! What tuning costs a model at other things than answering from a context.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::Questions;
use crate::data::example::{Encoder, Exchange};
use crate::data::prompt::{Method, Prompt, Role};
use crate::data::row::{Row, Set};
use crate::data::score::Scoring;
use crate::data::statistics::{Estimate, estimate};
use crate::kernels::Kernels;
use crate::model::files::ModelFiles;
use crate::stages::workshop::Respondent;

pub const BUILT_IN: [&str; 5] = [
    "builtin:prose",
    "builtin:closed-book",
    "builtin:arithmetic",
    "builtin:instructions",
    "builtin:long-answers",
];
/// Of a passage; the rest is not read.
const PROSE_TOKENS: usize = 1024;
const ANSWER_TOKENS: usize = 64;
const WORKED_ANSWER_TOKENS: usize = 320;
/// GSM8K's solutions end with this and their result.
const RESULT: &str = "####";

pub struct Task {
    set: Set,
    kind: Kind,
}

enum Kind {
    Prose(Vec<Vec<u32>>),
    /// With each row's `pattern`.
    Questions(Questions, Vec<Option<Regex>>),
}

/// A model's results on a task.
#[derive(Clone)]
pub struct Measured {
    pub name: String,
    is_prose: bool,
    /// Each row's NLL and tokens; or 1 if it is right, and 1.
    pub rows: Vec<[f64; 2]>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SideEffect {
    pub name: String,
    pub rows: usize,
    /// Otherwise it is the percentage of right answers.
    pub is_perplexity: bool,
    pub before: f64,
    pub after: f64,
    /// In percent of a perplexity, or else in points.
    pub change: Estimate,
    /// Worse by more than a tenth, and beyond noise.
    pub is_large_loss: bool,
}

impl Task {
    /// Questions are put as they stand, since the skills should outlast the training prompt.
    pub fn new(set: Set, base: &ModelFiles) -> Result<Self> {
        let (config, place) = (&base.config, |index: usize| format!("{}, row {}", set.name, index + 1));
        if set.rows.iter().all(|row| row.question.is_empty()) {
            let passage = |(index, row): (usize, &Row)| {
                let tokens = base.chat.plain(&row.context)?;
                ensure!(tokens.len() > 1, "{}: its `text` is too short to have a perplexity", place(index));
                Ok(tokens.into_iter().take(PROSE_TOKENS.min(config.max_positions)).collect())
            };
            return Ok(Self {
                kind: Kind::Prose(set.rows.iter().enumerate().map(passage).try_collect()?),
                set,
            });
        }
        let pattern = |(index, row): (usize, &Row)| {
            let pattern = row
                .fields
                .get("pattern")
                .and_then(|pattern| pattern.as_str())
                .filter(|pattern| !pattern.is_empty());
            ensure!(
                !row.question.is_empty() && (pattern.is_some() || !row.answers.is_empty()),
                "{}: give it a `question`, and `answers` or a `pattern`",
                place(index)
            );
            pattern
                .map(Regex::new)
                .transpose()
                .with_context(|| format!("{}: its `pattern` is no regular expression", place(index)))
        };
        let patterns = set.rows.iter().enumerate().map(pattern).try_collect()?;
        let prompt = Prompt::bare();
        let length = if set.rows.iter().any(|row| result(row).is_some()) {
            WORKED_ANSWER_TOKENS
        } else {
            ANSWER_TOKENS
        };
        let encoder = Encoder { chat: &base.chat, prompt: &prompt, role: Role::User };
        let questions = Questions::new(
            encoder,
            config,
            std::slice::from_ref(&set),
            Method::ClosedBook,
            length.min(config.max_positions / 2),
        )?;
        Ok(Self { kind: Kind::Questions(questions, patterns), set })
    }

    pub fn measure<B: Kernels>(&self, respondent: &Respondent<B>) -> Result<Measured> {
        let task = if self.set.rows.len() > 100 { &self.set.name } else { "" };
        let rows = match &self.kind {
            Kind::Prose(passages) => {
                let exchanges = passages
                    .iter()
                    .map(|tokens| Exchange { prompt: &tokens[..1], response: &tokens[1..] })
                    .collect_vec();
                let tokens = exchanges.iter().map(|each| each.response.len() as f64);
                respondent
                    .nll(&exchanges, task)?
                    .into_iter()
                    .zip(tokens)
                    .map(|(nll, tokens)| [nll * tokens, tokens])
                    .collect()
            }
            Kind::Questions(questions, patterns) => {
                let answered = questions.ask(respondent, vec![self.set.clone()], task)?;
                answered[0]
                    .rows
                    .iter()
                    .zip(patterns)
                    .map(|(row, pattern)| [is_right(row, pattern.as_ref()).into(), 1.0])
                    .collect()
            }
        };
        Ok(Measured { name: self.set.name.clone(), is_prose: matches!(self.kind, Kind::Prose(_)), rows })
    }
}

fn last_number(text: &str) -> Option<f64> {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?:\B-)?[0-9][0-9,]*(?:\.[0-9]+)?").expect("a valid pattern"));
    NUMBER.find_iter(text).last()?.as_str().replace(',', "").parse().ok()
}

fn result(row: &Row) -> Option<f64> {
    last_number(row.answers.first()?.rsplit_once(RESULT)?.1)
}

fn is_right(row: &Row, pattern: Option<&Regex>) -> bool {
    let has_answer = match result(row) {
        Some(result) => last_number(&row.prediction) == Some(result),
        None => row.answers.is_empty() || Scoring::Standard.judge(row, &row.prediction).follows_context,
    };
    has_answer && pattern.is_none_or(|pattern| pattern.is_match(&row.prediction))
}

impl Measured {
    fn figure(&self, rows: impl Iterator<Item = usize>) -> f64 {
        let [sum, weight] =
            rows.fold([0.0; 2], |[sum, weight], row| [sum + self.rows[row][0], weight + self.rows[row][1]]);
        // JSON has no infinity.
        if self.is_prose { (sum / weight).min(100.0).exp() } else { 100.0 * sum / weight }
    }

    /// Its rows may be those of several seeds, one after another.
    pub fn against(&self, before: &Self, seeds: usize, seed: u64) -> SideEffect {
        let (all, rows) = (0..self.rows.len(), self.rows.len() / seeds);
        let [change] = estimate(all.clone().map(|row| row % rows), seed, |rows| {
            let [before, after] = [before, self].map(|each| each.figure(rows.iter().copied()));
            [Some(if self.is_prose { 100.0 * (after / before - 1.0) } else { after - before })]
        });
        let ([before, after], change) =
            ([before, self].map(|each| each.figure(all.clone())), change.expect("it is always defined"));
        let is_large = if self.is_prose { after > 1.1 * before } else { after < 0.9 * before };
        SideEffect {
            name: self.name.clone(),
            rows,
            is_perplexity: self.is_prose,
            before,
            after,
            change,
            is_large_loss: is_large && change.is_clear(),
        }
    }
}

#[test]
fn a_worked_solution_is_judged_by_its_last_number() {
    let judge = |prediction: &str| {
        is_right(
            &Row {
                answers: vec!["3 · 400 = 1200\n#### 1,200".into()],
                prediction: prediction.into(),
                ..Row::default()
            },
            None,
        )
    };
    assert_eq!(
        ["It is $1,200.", "1400-1200", "1200 less 3", "-1200", "12000", ""].map(judge),
        [true, true, false, false, false, false]
    );
}
