//! What training minimises.

use burn::tensor::activation::relu;

use crate::data::example::{Example, Exchange};
use crate::kernels::Kernels;
use crate::kernels::autodiff::Var;
use crate::run::recipe;

pub trait Loss {
    /// The names of the terms that are logged. The first is the loss itself.
    const TERMS: &[&str];

    /// The responses whose NLL a row's loss is made of; equally many for each row.
    fn exchanges<'a>(&self, example: &'a Example) -> Vec<Exchange<'a>>;

    /// From a column of NLLs for each exchange to a column for each term, with a row for each row.
    /// `progress` goes from 0 at the first step to 1 at the last.
    fn terms<B: Kernels>(&self, nll: Var<B>, progress: f64) -> Var<B>;
}

/// ParamMute's loss, `α·KAT + β·KPO`. At β = 0 it is plain fine-tuning, and KPO is logged as 0.
impl Loss for recipe::Loss {
    const TERMS: &[&str] = &["loss", "kat", "kpo"];

    fn exchanges<'a>(&self, example: &'a Example) -> Vec<Exchange<'a>> {
        if self.beta > 0.0 { vec![example.open(), example.closed()] } else { vec![example.open()] }
    }

    fn terms<B: Kernels>(&self, nll: Var<B>, progress: f64) -> Var<B> {
        let margin = self.margin[0] + progress * (self.margin[1] - self.margin[0]);
        let kat = nll.clone().narrow(1, 0, 1);
        let kpo =
            if self.beta > 0.0 { relu(kat.clone() - nll.narrow(1, 1, 1) + margin) } else { kat.zeros_like() };
        Var::cat(vec![kat.clone() * self.alpha + kpo.clone() * self.beta, kat, kpo], 1)
    }
}
