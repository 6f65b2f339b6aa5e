//! The processes that `mpirun` or `srun` started for one command. Without them it is a team of one.
//!
//! All run the same code on the same files and take the same decisions. They share out the heavy
//! loops, and the first of them, the *leader*, does all the writing.

#[cfg_attr(feature = "mpi", path = "mpi.rs")]
#[cfg_attr(not(feature = "mpi"), path = "alone.rs")]
mod link;

use std::ops::Range;

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};

use crate::progress::Task;
pub use link::{abandon, join, leave, rank, size, sum, turn};

/// The number of processes that a launcher says it has started.
fn launched() -> usize {
    let told = |name| std::env::var(name).ok()?.parse().ok();
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"].into_iter().find_map(told).unwrap_or(1)
}

pub fn is_leader() -> bool {
    rank() == 0
}

/// This process's part of some work, of about the same cost as any other's.
pub fn share(costs: Vec<usize>) -> Range<usize> {
    part(&costs, rank(), size())
}

fn part(costs: &[usize], rank: usize, size: usize) -> Range<usize> {
    // An item goes to the process that its middle falls to.
    let (total, mut before) = (costs.iter().sum::<usize>(), 0);
    let owner = |cost: &usize| {
        before += cost;
        ((2 * before - cost) * size / (2 * total).max(1)).min(size - 1)
    };
    let owners: Vec<usize> = costs.iter().map(owner).collect();
    owners.partition_point(|&owner| owner < rank)..owners.partition_point(|&owner| owner <= rank)
}

/// Every process's value, in their order.
pub fn gather<T: Serialize + DeserializeOwned>(own: &T) -> Result<Vec<T>> {
    link::exchange(serde_json::to_vec(own)?).iter().map(|bytes| Ok(serde_json::from_slice(bytes)?)).collect()
}

/// The sum of every process's number, which need not be finite.
pub fn total(own: f64) -> f64 {
    link::exchange(own.to_ne_bytes().into())
        .iter()
        .map(|bytes| bytemuck::pod_read_unaligned::<f64>(bytes))
        .sum()
}

/// Fills in the results of the other processes, beside those at this one's `own` places.
pub fn pool<T: Clone + Serialize + DeserializeOwned>(
    results: &mut [T],
    own: &[usize],
    task: &dyn Task,
) -> Result<()> {
    if size() > 1 {
        let shares = gather(&own.iter().map(|&place| (place, results[place].clone())).collect::<Vec<_>>())?;
        shares.into_iter().flatten().for_each(|(place, result)| results[place] = result);
        task.advance((results.len() - own.len()) as u64);
    }
    Ok(())
}

/// Returns once all have come this far.
pub fn meet() {
    total(0.0);
}

/// The leader does `work` once all have come this far, and they wait for it. They get no result.
pub fn lead<T: Default>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    meet();
    let result = if is_leader() { work()? } else { T::default() };
    meet();
    Ok(result)
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn parts_hold_everything_once_and_cost_about_the_same(costs in proptest::collection::vec(0..50usize, 0..30), size in 1..9usize) {
        let parts: Vec<_> = (0..size).map(|rank| part(&costs, rank, size)).collect();
        assert!(parts.iter().cloned().flatten().eq(0..costs.len()));
        let fair = costs.iter().sum::<usize>() / size;
        assert!(parts.into_iter().all(|part| costs[part].iter().sum::<usize>() <= fair + 50));
    }
}
