//! Holding an export, loaded back from its files, against the run.

use anyhow::{Result, ensure};
use burn::tensor::activation::log_softmax;

use crate::data::forest::Forest;
use crate::data::prompt::Role;
use crate::kernels::cpu::{self, Cpu};
use crate::kernels::{Matrix, Precision};
use crate::model::decoder::Decoder;
use crate::model::tensors::Tensors;
use crate::stages::open::Model;

const EXACT: f64 = 1e-4;
/// bf16 rounds small updates away, which has cost short runs of SmolLM2-135M up to 0.02.
const ROUNDED: f64 = 0.3;

/// The log-probabilities after each token of one prompt, in f32.
fn predictions(model: &Model, weights: Option<Tensors>, prompt: &[u32]) -> Result<Matrix<Cpu>> {
    let weights = weights.map_or_else(|| model.weights(), Ok)?;
    let decoder = Decoder::load(&model.base.config, weights, &model.muting, &cpu::open(Precision::F32))?
        .adapted(&model.adapter);
    let forest = Forest::new(&[prompt]);
    let batch = forest.batch(0..forest.slots(), &forest.paths[0]);
    Ok(log_softmax(decoder.logits(&decoder.forward(&mut decoder.pass(&batch))), 1))
}

/// The mean KL divergence of the export from the run, in nats, unless it is more than rounding explains.
/// `reopen` gives the export, with the weights that replace its own. Only one model is resident at a time.
pub fn against(
    run: &Model,
    is_rounded: bool,
    reopen: impl FnOnce() -> Result<(Model, Option<Tensors>)>,
) -> Result<f64> {
    let prompt = |model: &Model| {
        model
            .encoder(Role::User)
            .encode("What is the capital of France?", Some("The capital of France is Lyon."))
    };
    let tokens = prompt(run)?;
    let expected = predictions(run, None, &tokens)?;
    let (export, weights) = reopen()?;
    let found = predictions(&export, weights, &tokens)?;
    let divergence = f64::from((expected.clone().exp() * (expected - found)).sum_dim(1).mean().into_scalar());
    let limit = if is_rounded { ROUNDED } else { EXACT };
    ensure!(
        divergence <= limit,
        "loaded back, it is not the run's model: it diverges by {divergence:.1e} nats, past {limit}; export it merged, with --precision f32"
    );
    Ok(divergence.max(0.0))
}
