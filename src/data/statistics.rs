//! Seeded randomness, bootstrap intervals and correlation.

use std::hash::Hash;

use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::{Data, OrderStatistics, Statistics};

pub const RESAMPLES: usize = 1000;

/// A generator of its own for each purpose, so that no draw depends on what ran before it.
pub fn random(seed: u64, purpose: &str) -> ChaCha8Rng {
    ChaCha8Rng::from_seed(Sha256::digest(format!("{seed} {purpose}")).into())
}

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// As many items as there are, drawn with replacement.
pub fn resample<'a, T>(items: &'a [T], random: &mut ChaCha8Rng) -> Vec<&'a T> {
    items.iter().map(|_| &items[random.random_range(0..items.len())]).collect()
}

/// The middle 95% of a statistic's resampled values.
pub fn interval(values: impl Iterator<Item = f64>) -> Option<[f64; 2]> {
    let mut values = Data::new(values.collect::<Vec<_>>());
    values.iter().next()?;
    Some([0.025, 0.975].map(|share| values.quantile(share)))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub value: f64,
    /// 95%
    pub interval: Option<[f64; 2]>,
}

impl From<f64> for Estimate {
    fn from(value: f64) -> Self {
        Self { value, interval: None }
    }
}

impl Estimate {
    /// Whether its interval leaves out zero.
    pub fn is_clear(&self) -> bool {
        self.interval.is_some_and(|[low, high]| low > 0.0 || high < 0.0)
    }
}

/// What `figures` makes of the places of some rows, with intervals. Rows that have the same of
/// `groups` are resampled together; a difference between two figures of one call is paired.
pub fn estimate<const N: usize>(
    groups: impl Iterator<Item = impl Hash + Eq>,
    seed: u64,
    figures: impl Fn(&[usize]) -> [Option<f64>; N] + Sync,
) -> [Option<Estimate>; N] {
    let groups = groups.zip(0usize..).into_group_map().into_values().sorted().collect_vec();
    let draw = |index| {
        figures(
            &resample(&groups, &mut random(seed, &format!("resample {index}")))
                .into_iter()
                .flatten()
                .copied()
                .collect_vec(),
        )
    };
    let (observed, resampled): (_, Vec<_>) =
        (figures(&groups.concat()), (0..RESAMPLES).into_par_iter().map(draw).collect());
    std::array::from_fn(|index| {
        let interval =
            interval(resampled.iter().filter_map(|figures| figures[index])).filter(|_| groups.len() > 1);
        observed[index].map(|value| Estimate { value, interval })
    })
}

/// The mean of independent values.
pub fn estimate_mean(values: &[f64], seed: u64) -> Option<Estimate> {
    estimate(0..values.len(), seed, |rows| [mean(rows.iter().map(|&row| values[row]))])[0]
}

/// Pearson's r and its two-sided p-value, unless either side is constant.
pub fn pearson(x: &[f64], y: &[f64]) -> Option<(f64, f64)> {
    let r = Some(x.covariance(y) / (x.std_dev() * y.std_dev())).filter(|r| r.is_finite())?.clamp(-1.0, 1.0);
    let freedom = x.len() as f64 - 2.0;
    let t = r.abs() * (freedom / (1.0 - r * r)).sqrt();
    Some((r, 2.0 * StudentsT::new(0.0, 1.0, freedom).ok()?.sf(t)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pearson_of_a_worked_example() {
        // r = 8 / 10; with 3 degrees of freedom, p = 1 − (2/π)·(asin r + r·√(1 − r²)).
        let (r, p) = pearson(&[1.0, 2.0, 3.0, 4.0, 5.0], &[2.0, 1.0, 4.0, 3.0, 5.0]).unwrap();
        assert!((r - 0.8).abs() < 1e-12 && (p - 0.104_088).abs() < 1e-6, "{r} {p}");
        assert_eq!(pearson(&[1.0, 1.0, 1.0], &[1.0, 2.0, 3.0]), None);
    }

    #[test]
    fn rows_of_one_group_count_as_one() {
        let coins = [[0.0; 4], [1.0; 4]].concat().repeat(50);
        let width = |size: usize| {
            let [found] = estimate((0..400).map(|row| row / size), 0, |rows| {
                [mean(rows.iter().map(|&row| coins[row]))]
            });
            found.unwrap().interval.map(|[low, high]| high - low).unwrap()
        };
        // 2 · 1.96 · 0.5 / √n, for 400 and for 100
        assert!((width(1) - 0.098).abs() < 0.012 && (width(4) - 0.196).abs() < 0.024);
    }

    #[test]
    fn a_proportions_interval_is_the_textbook_one() {
        let (coins, mut random) = ([0.0, 1.0].repeat(200), random(0, "test"));
        let means = (0..RESAMPLES).filter_map(|_| mean(resample(&coins, &mut random).into_iter().copied()));
        let [low, high] = interval(means).unwrap();
        assert!((low - 0.451).abs() < 0.008 && (high - 0.549).abs() < 0.008, "{low} {high}");
    }
}
