//! Holding rows out for evaluation or validation.

use std::collections::HashSet;

use itertools::Itertools;
use rand::seq::SliceRandom;

use super::row::{Row, Set};
use super::statistics::random;

const FEWEST_WORTH_SCORING: usize = 10;

/// One row in `parts`, and no more than `limit`; none if that would be too few to score.
pub fn share(rows: &[Row], parts: usize, limit: usize) -> usize {
    Some(rows.len() / parts)
        .filter(|&share| share >= FEWEST_WORTH_SCORING)
        .map_or(0, |share| share.min(limit))
}

/// Takes up to `count` rows, whole contexts at a time, so that none is on both sides.
pub fn hold_out(rows: &mut Vec<Row>, count: usize, name: &str, seed: u64) -> Option<Set> {
    let mut contexts = rows.iter().map(|row| &row.context).counts().into_iter().sorted().collect_vec();
    contexts.shuffle(&mut random(seed, &format!("{name} rows")));
    let (mut room, mut held) = (count, HashSet::new());
    for (context, count) in contexts {
        if count <= room {
            room -= count;
            held.insert(context.clone());
        }
    }
    let rows = rows.extract_if(.., |row| held.contains(&row.context)).collect_vec();
    (!rows.is_empty()).then(|| Set { name: name.into(), rows })
}
