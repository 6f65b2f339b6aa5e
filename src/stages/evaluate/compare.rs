//! Before and after, with intervals. Rows that share a context are resampled together.

use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::verdicts;
use crate::data::row::Set;
use crate::data::score::{Metrics, Scoring, Verdict, percentages};
use crate::data::statistics::{Estimate, estimate};

/// All that comparing needs of a set with its predictions.
#[derive(Clone)]
pub struct Judged {
    pub name: String,
    /// A hash of each row's.
    pub contexts: Vec<u64>,
    pub verdicts: Vec<Verdict>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Comparison {
    pub name: String,
    pub rows: usize,
    pub before: Metrics<Option<Estimate>>,
    pub after: Metrics<Option<Estimate>>,
    /// Paired: each resample scores both models on the same rows.
    pub change: Metrics<Option<Estimate>>,
    /// Whether ConR fell or MR rose.
    pub is_worse: bool,
    /// Up to two answers that got better and one that got worse.
    #[serde(skip_deserializing)]
    pub examples: Vec<Changed>,
}

#[derive(Clone, Serialize)]
pub struct Changed {
    /// Counts from 0.
    pub row: usize,
    pub question: String,
    pub gold: String,
    pub before: String,
    pub after: String,
    pub is_better: bool,
}

impl Judged {
    pub fn new(set: &Set, scoring: Scoring) -> Self {
        Self {
            name: set.name.clone(),
            contexts: set.rows.iter().map(|row| xxh3_64(row.context.as_bytes())).collect(),
            verdicts: verdicts(set, scoring),
        }
    }

    pub fn against(&self, before: &Self, seed: u64) -> Comparison {
        let estimates: [_; 15] = estimate(self.contexts.iter(), seed, |rows| {
            let [before, after] = [before, self]
                .map(|set| percentages(rows.iter().map(|&row| &set.verdicts[row])).into_array());
            let figures =
                [before, after, std::array::from_fn(|metric| Some(after[metric]? - before[metric]?))];
            std::array::from_fn(|index| figures.as_flattened()[index])
        });
        let [before, after, change] =
            std::array::from_fn(|column| Metrics::from_array(estimates.as_chunks().0[column]));
        let is_worse = change.conr.is_some_and(|change| change.value < 0.0)
            || change.mr.is_some_and(|change| change.value > 0.0);
        Comparison {
            name: self.name.clone(),
            rows: self.verdicts.len(),
            before,
            after,
            change,
            is_worse,
            examples: Vec::new(),
        }
    }
}

/// The answers that got better or worse, the largest changes first.
pub fn changes(before: &Set, after: &Set, scoring: Scoring) -> Vec<Changed> {
    let merit = |verdict: Verdict| {
        2 * i32::from(verdict.follows_context) + i32::from(verdict.exact)
            - i32::from(verdict.follows_memory == Some(true))
    };
    let gains = izip!(0.., verdicts(before, scoring), verdicts(after, scoring))
        .map(|(row, old, new)| (row, merit(new) - merit(old)));
    let changed = |(row, gain): (usize, i32)| Changed {
        row,
        question: after.rows[row].question.clone(),
        gold: after.rows[row].answers[0].clone(),
        before: before.rows[row].prediction.clone(),
        after: after.rows[row].prediction.clone(),
        is_better: gain > 0,
    };
    gains.filter(|&(_, gain)| gain != 0).sorted_by_key(|(_, gain)| -gain.abs()).map(changed).collect()
}

pub fn compare(before: &Set, after: &Set, scoring: Scoring, seed: u64) -> Comparison {
    let (better, worse): (Vec<_>, Vec<_>) =
        changes(before, after, scoring).into_iter().partition(|change| change.is_better);
    let examples = better.into_iter().take(2).chain(worse.into_iter().take(1)).collect();
    Comparison { examples, ..Judged::new(after, scoring).against(&Judged::new(before, scoring), seed) }
}
