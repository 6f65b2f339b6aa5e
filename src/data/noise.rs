//! Noisy retrieval: unrelated passages around the right one.

use anyhow::{Result, ensure};
use itertools::Itertools;
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::row::Set;
use super::score::mentions;
use super::statistics::random;

/// Puts each row's context, at a random place, among `count` others of its set that lack its answer.
pub fn surround(set: &mut Set, count: usize, seed: u64) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    let passages = set.rows.iter().map(|row| row.context.clone()).unique().collect_vec();
    let mut random = random(seed, "unrelated passages");
    for (index, row) in set.rows.iter_mut().enumerate() {
        let drawn = passages.sample(&mut random, 20 * (count + 1));
        let mut all = drawn
            .filter(|passage| **passage != row.context && !mentions(passage, &row.answers))
            .take(count)
            .collect_vec();
        ensure!(
            all.len() == count,
            "{}, row {}: too few other contexts lack its answer; ask for less noise, or give more rows",
            set.name,
            index + 1
        );
        all.insert(random.random_range(0..=count), &row.context);
        row.context = all.iter().join("\n\n");
    }
    Ok(())
}
