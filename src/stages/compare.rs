//! Before and after, with intervals. Rows that share a context are resampled together.

use itertools::Itertools;
use serde::Serialize;

use super::evaluate::verdicts;
use crate::data::score::{Metrics, Scoring, Verdict, percentages};
use crate::data::source::Set;
use crate::data::statistics::{RESAMPLES, interval, random, resample};

#[derive(Clone, Copy, Serialize)]
pub struct Estimate {
    pub value: f64,
    /// 95%
    pub interval: Option<[f64; 2]>,
}

#[derive(Serialize)]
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
    pub examples: Vec<Changed>,
}

#[derive(Serialize)]
pub struct Changed {
    pub question: String,
    pub gold: String,
    pub before: String,
    pub after: String,
    pub is_better: bool,
}

pub fn compare(before: &Set, after: &Set, scoring: Scoring, seed: u64) -> Comparison {
    let verdicts = [before, after].map(|set| verdicts(set, scoring));
    let figures = |rows: &[usize]| {
        let [before, after] =
            verdicts.each_ref().map(|all| percentages(rows.iter().map(|&row| &all[row])).into_array());
        [before, after, std::array::from_fn(|metric| Some(after[metric]? - before[metric]?))]
    };
    let rows = (0..after.rows.len()).collect_vec();
    let contexts = rows
        .iter()
        .copied()
        .into_group_map_by(|&row| &after.rows[row].context)
        .into_values()
        .sorted()
        .collect_vec();
    let mut random = random(seed, "score resamples");
    let resampled = (0..RESAMPLES)
        .map(|_| figures(&resample(&contexts, &mut random).into_iter().flatten().copied().collect_vec()));
    let (observed, resampled) = (figures(&rows), resampled.collect_vec());
    let estimates = |column: usize| {
        Metrics::from_array(std::array::from_fn(|metric| {
            let interval = interval(resampled.iter().filter_map(|figures| figures[column][metric]));
            observed[column][metric].map(|value| Estimate { value, interval })
        }))
    };
    let change = Metrics::from_array(observed[2]);

    let merit = |verdict: &Verdict| {
        2 * i32::from(verdict.follows_context) + i32::from(verdict.exact)
            - i32::from(verdict.follows_memory == Some(true))
    };
    let gain = |&row: &usize| merit(&verdicts[1][row]) - merit(&verdicts[0][row]);
    let better = rows.iter().filter(|row| gain(row) > 0).sorted_by_key(|row| -gain(row)).take(2);
    let worse = rows.iter().filter(|row| gain(row) < 0).min_by_key(|row| gain(row));
    let changed = |row: &usize| Changed {
        question: after.rows[*row].question.clone(),
        gold: after.rows[*row].answers[0].clone(),
        before: before.rows[*row].prediction().unwrap_or_default(),
        after: after.rows[*row].prediction().unwrap_or_default(),
        is_better: gain(row) > 0,
    };
    Comparison {
        name: after.name.clone(),
        rows: rows.len(),
        before: estimates(0),
        after: estimates(1),
        change: estimates(2),
        is_worse: change.conr.is_some_and(|change| change < 0.0)
            || change.mr.is_some_and(|change| change > 0.0),
        examples: better.chain(worse).map(changed).collect(),
    }
}
