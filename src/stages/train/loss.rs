//! What training minimises.

use burn::tensor::{TensorData, activation::relu};

use crate::data::example::{Example, Exchange};
use crate::kernels::Kernels;
use crate::kernels::autodiff::Var;
use crate::run::recipe;

/// What is logged: the loss itself, the NLL of the wanted answer, and the term that ranks it.
pub const TERMS: [&str; 3] = ["loss", "kat", "kpo"];

pub trait Loss {
    fn rows(&self) -> usize;

    /// The responses whose NLL a row's loss is made of; equally many for each row.
    fn exchanges(&self, row: usize) -> Vec<Exchange<'_>>;

    /// Another model's slopes on a row's last exchange, if that is to be learnt from it and not from its tokens.
    fn teacher(&self, _row: usize) -> Option<&TensorData> {
        None
    }

    /// From a column of NLLs for each exchange to one for each of [`TERMS`], with a row for each of `rows`.
    /// `progress` goes from 0 at the first step to 1 at the last.
    fn terms<B: Kernels>(&self, nll: Var<B>, rows: &[usize], progress: f64) -> [Var<B>; 3];
}

/// ParamMute's loss, `α·KAT + β·KPO`. At β = 0 it is plain fine-tuning, and KPO is logged as 0.
pub struct Margin<'a> {
    pub examples: &'a [Example],
    pub settings: &'a recipe::Loss,
}

impl Loss for Margin<'_> {
    fn rows(&self) -> usize {
        self.examples.len()
    }

    fn exchanges(&self, row: usize) -> Vec<Exchange<'_>> {
        let example = &self.examples[row];
        if self.settings.beta > 0.0 { vec![example.open(), example.closed()] } else { vec![example.open()] }
    }

    fn terms<B: Kernels>(&self, nll: Var<B>, _: &[usize], progress: f64) -> [Var<B>; 3] {
        let recipe::Loss { alpha, beta, margin: [first, last], .. } = *self.settings;
        let kat = nll.clone().narrow(1, 0, 1);
        let kpo = if beta > 0.0 {
            relu(kat.clone() - nll.narrow(1, 1, 1) + (first + progress * (last - first)))
        } else {
            kat.zeros_like()
        };
        [kat.clone() * alpha + kpo.clone() * beta, kat, kpo]
    }
}
