//! Contrastive decoding's rules, in stock Burn operations.

use burn::tensor::{activation::softmax, backend::Backend};
use serde::Serialize;

use super::Matrix;

#[derive(Clone, Copy, Serialize)]
pub enum Contrast {
    Cad,
    AdaCad,
    Coiecd,
}

impl Contrast {
    pub(super) fn apply<B: Backend>(self, with: Matrix<B>, without: Matrix<B>) -> Matrix<B> {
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
