//! CoFaithfulQA for any model and QA set: the questions on which its belief agrees with the
//! evidence, and those on which it conflicts.

mod judge;

use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use super::belief::{Agreement, Belief, beliefs};
use super::workshop::Respondent;
use crate::data::row::Row;
use crate::data::score::words;
use crate::endpoint::{Asker, Endpoint};
use crate::kernels::Kernels;
use crate::run::recipe::Recipe;
use crate::{files, team};

pub const FAITHFUL: &str = "faithful.jsonl";
pub const UNFAITHFUL: &str = "unfaithful.jsonl";
pub const LABELLED: &str = "labelled.jsonl";
pub const COUNTS: &str = "counts.json";

pub struct Builder<'a> {
    /// With none, beliefs are judged by string match.
    pub judges: &'a [Endpoint],
    /// Answers the rows that have no gold answer.
    pub labeller: Option<&'a Endpoint>,
    pub concurrency: usize,
    pub recipe: &'a Recipe,
    pub folder: &'a Path,
}

/// Each row that was read is counted once, from `duplicates` on.
#[derive(Default, Serialize)]
pub struct Counts {
    pub read: usize,
    pub duplicates: usize,
    pub without_answer: usize,
    pub without_belief: usize,
    pub unreadable_verdict: usize,
    pub judges_disagree: usize,
    pub partly_correct: usize,
    pub faithful: usize,
    pub unfaithful: usize,
    /// Of the faithful and the unfaithful rows, those whose gold answer is the labeller's.
    pub model_labelled: usize,
}

#[derive(Default)]
pub struct Built {
    pub counts: Counts,
    /// The faithful and the unfaithful rows, as they were written.
    pub rows: Vec<Value>,
}

impl Builder<'_> {
    pub fn build<B: Kernels>(&self, respondent: &Respondent<B>, mut rows: Vec<Row>) -> Result<Built> {
        let mut counts = Counts { read: rows.len(), ..Counts::default() };
        rows.iter_mut().for_each(|row| row.answers.retain(|answer| !words(answer).is_empty()));
        // Of duplicates, one with an answer is kept.
        let answered_first = rows.into_iter().enumerate().sorted_by_key(|(_, row)| row.answers.is_empty());
        let distinct = answered_first.unique_by(|(_, row)| {
            [row.question.trim().trim_end_matches('?'), &row.context]
                .map(|text| text.to_lowercase().split_whitespace().join(" "))
        });
        let mut rows = distinct.sorted_by_key(|(index, _)| *index).map(|(_, row)| row).collect_vec();
        counts.duplicates = counts.read - rows.len();
        self.label(&mut rows)?;
        counts.without_answer = rows.extract_if(.., |row| row.answers.is_empty()).count();
        ensure!(
            !rows.is_empty(),
            "no row has a gold answer; give `answers`, or have an endpoint answer from the context with --labeller"
        );
        if self.labeller.is_some() {
            let labelled = rows.iter().map(|row| written(row, json!({})));
            team::lead(|| files::write_json_lines(&self.folder.join(LABELLED), labelled))?;
        }

        let beliefs = beliefs(respondent, self.recipe, &rows.iter().collect_vec())?;
        let believed =
            rows.iter().zip(beliefs).filter_map(|(row, belief)| Some((row, belief?))).collect_vec();
        counts.without_belief = rows.len() - believed.len();
        team::lead(|| {
            let mut kept = Vec::new();
            for ((row, belief), verdicts) in believed.iter().zip(self.verdicts(&believed)?) {
                let agreed = verdicts.map(|verdicts| verdicts.into_iter().all_equal_value().ok());
                *match agreed {
                    None => &mut counts.unreadable_verdict,
                    Some(None) => &mut counts.judges_disagree,
                    Some(Some(Agreement::Partly)) => &mut counts.partly_correct,
                    Some(Some(verdict)) => {
                        kept.push(written(row, judged(belief, verdict == Agreement::Correct)));
                        if verdict == Agreement::Correct {
                            &mut counts.faithful
                        } else {
                            &mut counts.unfaithful
                        }
                    }
                } += 1;
            }
            counts.model_labelled = kept.iter().filter(|row| row["model_labelled"] == true).count();
            for (name, is_faithful) in [(FAITHFUL, true), (UNFAITHFUL, false)] {
                files::write_json_lines(
                    &self.folder.join(name),
                    kept.iter().filter(|row| row["is_faithful"] == is_faithful),
                )?;
            }
            files::write_json(&self.folder.join(COUNTS), &counts)?;
            Ok(Built { counts, rows: kept })
        })
    }

    fn ask(&self, endpoint: &Endpoint, prompts: &[String]) -> Result<Vec<String>> {
        Asker::open(self.folder, self.concurrency)?.ask(endpoint, prompts, 0)
    }

    fn label(&self, rows: &mut [Row]) -> Result<()> {
        let Some(labeller) = self.labeller else { return Ok(()) };
        let open = rows.iter_mut().filter(|row| row.answers.is_empty()).collect_vec();
        let replies =
            team::lead(|| self.ask(labeller, &open.iter().map(|row| judge::answering(row)).collect_vec()))?;
        for (row, reply) in open.into_iter().zip(team::gather(&replies)?.remove(0)) {
            row.answers.extend(judge::answer(row, &reply));
            row.fields.extend([
                ("model_labelled".into(), true.into()),
                ("labelled_by".into(), labeller.model.clone().into()),
            ]);
        }
        Ok(())
    }

    /// Every judge's verdict on each belief, unless one is unreadable.
    fn verdicts(&self, believed: &[(&Row, Belief)]) -> Result<Vec<Option<Vec<Agreement>>>> {
        if self.judges.is_empty() {
            return Ok(believed.iter().map(|(row, belief)| Some(vec![belief.agreement(row)])).collect());
        }
        let prompts = believed.iter().map(|(row, belief)| judge::judging(row, belief)).collect_vec();
        let replies: Vec<_> = self.judges.iter().map(|judge| self.ask(judge, &prompts)).try_collect()?;
        Ok((0..prompts.len())
            .map(|row| replies.iter().map(|replies| judge::verdict(&replies[row])).collect())
            .collect())
    }
}

/// With the published set's field names, spelt as it spells them, and a label that locating can use.
fn judged(belief: &Belief, is_faithful: bool) -> Value {
    json!({
        "parametric_answer": belief.answer,
        "majority_res_freq": belief.votes,
        "parametric_evidencde": belief.response,
        "pred": belief.response,
        "is_faithful": is_faithful,
    })
}

/// A row in our own layout, with the fields of `more`.
fn written(row: &Row, more: Value) -> Value {
    let mut written = json!({"question": row.question, "answers": row.answers, "context": row.context});
    let marks = row
        .fields
        .iter()
        .filter(|(name, _)| ["id", "model_labelled", "labelled_by"].contains(&name.as_str()));
    for (name, value) in more.as_object().into_iter().flatten().chain(marks) {
        written[name] = value.clone();
    }
    written
}
