//! How the next token is picked from the logits.

use burn::tensor::{Tensor, TensorData};
use itertools::Itertools;
use rand::RngExt;
use serde::Serialize;

use crate::data::statistics::random;
use crate::kernels::{Contrast, Kernels, Matrix};

/// By default it is greedy.
#[derive(Clone, Default, Serialize)]
pub struct Rule {
    /// With one, each prompt is followed by its twin without the context, and both get one answer.
    pub contrast: Option<Contrast>,
    /// The answers take these in turn. None, or just 0, is greedy.
    pub temperatures: Vec<f64>,
    pub seed: u64,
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
        let logits = self.contrast.map(|contrast| B::contrast(contrast, view(0), view(1))).unwrap_or(logits);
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
