//! A LoRA adapter: a low-rank update for each linear of a model.

use std::collections::BTreeMap;

use burn::tensor::{ElementConversion, Tensor, TensorData, backend::Backend};
use rand::RngExt;

use super::config::{Config, Site};
use super::muting::Muting;
use crate::data::statistics::random;
use crate::kernels::{Matrix, Vector};

#[derive(Clone, Debug)]
pub struct Adapter<B: Backend> {
    pub rank: usize,
    /// The updates are multiplied by `alpha / rank`.
    pub alpha: f64,
    /// A and B for each layer and site, laid out as in [`Lora`](crate::kernels::Lora).
    pub updates: BTreeMap<(usize, Site), [Matrix<B>; 2]>,
    /// What a DoRA adapter multiplies each output by.
    pub gains: BTreeMap<(usize, Site), Vector<B>>,
}

impl<B: Backend> Adapter<B> {
    /// An adapter that changes nothing yet, drawn as PEFT draws one. Silenced FFNs get none.
    pub fn new(
        config: &Config,
        muting: &Muting,
        rank: usize,
        alpha: f64,
        seed: u64,
        device: &B::Device,
    ) -> Self {
        let update = |(layer, site): (usize, Site)| {
            let [a, b] = Self::shapes(config, site, rank);
            let (mut random, bound) =
                (random(seed, &config.projections(layer, site)[0].name), 1.0 / (a[1] as f32).sqrt());
            let values: Vec<f32> = (0..a[0] * a[1]).map(|_| random.random_range(-bound..bound)).collect();
            ((layer, site), [Tensor::from_data(TensorData::new(values, a), device), Tensor::zeros(b, device)])
        };
        Self {
            rank,
            alpha,
            updates: Self::sites(config, muting).map(update).collect(),
            gains: BTreeMap::new(),
        }
    }

    /// An adapter with no updates, which costs nothing.
    pub fn empty(rank: usize, alpha: f64) -> Self {
        Self { rank, alpha, updates: BTreeMap::new(), gains: BTreeMap::new() }
    }

    /// The linears that are trained.
    pub fn sites(config: &Config, muting: &Muting) -> impl Iterator<Item = (usize, Site)> {
        config.sites().filter(|&(layer, site)| !(site.is_ffn() && muting.silences(layer)))
    }

    /// The shapes of a site's A and B.
    pub fn shapes(config: &Config, site: Site, rank: usize) -> [[usize; 2]; 2] {
        let projections = config.projections(0, site);
        [
            [projections.len() * rank, projections[0].inputs],
            [rank, projections.iter().map(|each| each.outputs).sum()],
        ]
    }

    /// Takes over each update that `other` has. An A of zeros stands for none: it could never learn.
    pub fn start_from(&mut self, other: &Self, config: &Config) {
        for (layer, site) in config.sites() {
            let Some((own, others)) =
                self.factors(config, layer, site).zip(other.factors(config, layer, site))
            else {
                continue;
            };
            let pick = |(own, other): ([Matrix<B>; 2], [Matrix<B>; 2])| {
                if other[0].clone().any().into_scalar().elem() { other } else { own }
            };
            self.set_factors(layer, site, own.into_iter().zip(others).map(pick).collect());
        }
    }

    pub fn scale(&self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// A, `[rank, inputs]`, and B, `[outputs, rank]`, of each projection of a site.
    pub fn factors(&self, config: &Config, layer: usize, site: Site) -> Option<Vec<[Matrix<B>; 2]>> {
        let [a, b] = self.updates.get(&(layer, site))?.clone();
        let outputs = config.projections(layer, site).iter().map(|each| each.outputs).collect();
        let pairs = a.split(self.rank, 0).into_iter().zip(b.split_with_sizes(outputs, 1));
        Some(pairs.map(|(a, b)| [a, b.transpose()]).collect())
    }

    /// The reverse of [`factors`](Self::factors).
    pub fn set_factors(&mut self, layer: usize, site: Site, factors: Vec<[Matrix<B>; 2]>) {
        let (a, b) = factors.into_iter().map(|[a, b]| (a, b.transpose())).unzip();
        self.updates.insert((layer, site), [Tensor::cat(a, 0), Tensor::cat(b, 1)]);
    }

    /// The same adapter for another back end.
    pub fn to<Other: Backend>(&self, device: &Other::Device) -> Adapter<Other> {
        let matrices =
            |pair: &[Matrix<B>; 2]| pair.each_ref().map(|matrix| Tensor::from_data(matrix.to_data(), device));
        Adapter {
            rank: self.rank,
            alpha: self.alpha,
            updates: self.updates.iter().map(|(&site, pair)| (site, matrices(pair))).collect(),
            gains: self
                .gains
                .iter()
                .map(|(&site, gain)| (site, Tensor::from_data(gain.to_data(), device)))
                .collect(),
        }
    }
}
