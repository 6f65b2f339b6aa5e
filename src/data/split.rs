//! Holding rows out for evaluation.

use std::collections::HashSet;

use itertools::Itertools;
use rand::seq::SliceRandom;

use super::row::Row;
use super::source::Set;
use super::statistics::random;

const FEWEST_WORTH_SCORING: usize = 10;

/// Takes up to a tenth of the rows and at most `limit`, whole contexts at a time, so that none is on
/// both sides.
pub fn hold_out(rows: &mut Vec<Row>, limit: usize, seed: u64) -> Option<Set> {
    if rows.len() / 10 < FEWEST_WORTH_SCORING {
        return None;
    }
    let mut contexts = rows.iter().map(|row| &row.context).counts().into_iter().sorted().collect_vec();
    contexts.shuffle(&mut random(seed, "held-out rows"));
    let (mut room, mut held) = ((rows.len() / 10).min(limit), HashSet::new());
    for (context, count) in contexts {
        if count <= room {
            room -= count;
            held.insert(context.clone());
        }
    }
    let rows = rows.extract_if(.., |row| held.contains(&row.context)).collect_vec();
    (!rows.is_empty()).then(|| Set { name: "held-out".into(), rows })
}
