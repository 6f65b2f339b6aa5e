//! How the next token is picked from the logits.

use burn::tensor::{Tensor, TensorData, activation::softmax};
use itertools::Itertools;
use rand::RngExt;
use serde::Serialize;

use crate::data::statistics::random;
use crate::kernels::{Kernels, Matrix};

/// By default it is greedy.
#[derive(Clone, Default, Serialize)]
pub struct Rule {
    /// With one, each prompt is followed by its twin without the context, and both get one answer.
    pub contrast: Option<Contrast>,
    /// The answers take these in turn. None, or just 0, is greedy.
    pub temperatures: Vec<f64>,
    pub seed: u64,
}

#[derive(Clone, Copy, Serialize)]
pub enum Contrast {
    Cad,
    AdaCad,
    Coiecd,
}

impl Contrast {
    /// From the logits with the context and without it to those that are decoded from.
    pub fn apply<B: Kernels>(self, with: Matrix<B>, without: Matrix<B>) -> Matrix<B> {
        let lead = with.clone() - without.clone();
        match self {
            Self::Cad => with + lead,
            Self::AdaCad => {
                let entropy = |p: Matrix<B>| -(p.clone().clamp_min(f32::MIN_POSITIVE).log() * p).sum_dim(1);
                let (p, q) = (softmax(with.clone(), 1), softmax(without, 1));
                let divergence = entropy((p.clone() + q.clone()) * 0.5) - (entropy(p) + entropy(q)) * 0.5;
                with + lead * divergence
            }
            Self::Coiecd => {
                // A probability four times another is a logit ln 4 above it.
                let near_top = (with.clone() - with.clone().max_dim(1)).greater_elem(-4f32.ln()).float();
                let has_rivals = near_top.clone().sum_dim(1).greater_elem(1.0).float();
                let near_bottom = (with.clone() - with.min_dim(1)).lower_elem(4f32.ln()).float();
                without + lead * ((near_top * has_rivals).max_pair(near_bottom) + 1.0)
            }
        }
    }
}

impl Rule {
    pub fn sampling(temperature: f64, seed: u64) -> Self {
        Self { contrast: None, temperatures: vec![temperature], seed }
    }

    /// The prompts that make one answer.
    pub fn views(&self) -> usize {
        1 + usize::from(self.contrast.is_some())
    }

    /// `turns` gives the answer and the step of each row of a view; `logits` has one view after another.
    pub fn pick<B: Kernels>(&self, logits: Matrix<B>, turns: &[(usize, usize)]) -> Vec<u32> {
        let view = |index: usize| logits.clone().narrow(0, index * turns.len(), turns.len());
        let logits = self.contrast.map(|contrast| contrast.apply(view(0), view(1))).unwrap_or(logits);
        let draws =
            || turns.iter().map(|turn| random(self.seed, &format!("token {turn:?}")).random()).collect_vec();
        match self.temperatures[..] {
            [] | [0.0] => B::likeliest(logits),
            [temperature] => B::sample(logits, temperature as f32, &draws()),
            ref several => {
                let each =
                    turns.iter().map(|(answer, _)| several[answer % several.len()] as f32).collect_vec();
                let each = Tensor::from_data(TensorData::new(each, [turns.len(), 1]), &logits.device());
                B::sample(logits / each, 1.0, &draws())
            }
        }
    }
}
