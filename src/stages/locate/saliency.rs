//! The parameters that recalling an answer leans on most: those with the largest `|w·∂L/∂w|`.

use anyhow::Result;
use burn::tensor::{DType, Tensor};
use itertools::Itertools;

use crate::data::example::Exchange;
use crate::kernels::Kernels;
use crate::kernels::autodiff::Var;
use crate::model::adapter::Adapter;
use crate::model::decoder::Decoder;
use crate::model::mask::Mask;
use crate::model::memory::Division;
use crate::progress;
use crate::stages::job::Job;
use crate::stages::train::{gradient::gradient, loss::Loss};

/// The NLL of the gold answers without their context.
struct Recall<'a>(&'a Job);

impl Loss for Recall<'_> {
    fn rows(&self) -> usize {
        self.0.examples.len()
    }

    fn exchanges(&self, row: usize) -> Vec<Exchange<'_>> {
        vec![self.0.examples[row].closed()]
    }

    fn terms<B: Kernels>(&self, nll: Var<B>, _: &[usize], _: f64) -> [Var<B>; 3] {
        [nll.clone(), nll.clone(), nll.zeros_like()]
    }
}

/// In each of these layers, as many weights as its FFN holds, packed for a [`Mask`].
pub fn salient<B: Kernels>(
    job: &Job,
    decoder: &Decoder<B>,
    layers: &[usize],
    division: &Division,
) -> Result<Vec<(String, Vec<u8>)>> {
    let (config, device, weights) = (&decoder.config, &decoder.engine.device, job.base.weights()?);
    let (task, mut packed) =
        (progress::task("Finding salient parameters", layers.len(), "layers"), Vec::new());
    for &layer in layers {
        // With A the identity, the gradient of B is that of the frozen weight itself.
        let mut adapter = Adapter::empty(1, 1.0);
        for (own, site) in config.sites() {
            let projections = config.projections(own, site);
            let (inputs, outputs) =
                (projections[0].inputs, projections.iter().map(|each| each.outputs).sum());
            let a =
                if own == layer { Tensor::eye(inputs, device) } else { Tensor::zeros([1, inputs], device) };
            let b = Tensor::zeros([a.dims()[0], outputs], device);
            adapter.updates.insert((own, site), [a.repeat_dim(0, projections.len()), b]);
        }
        let slopes = gradient(&decoder.adapted(&adapter), &job.sample, &Recall(job), 0.0, division).matrices;
        let mut scores = Vec::new();
        for ((_, site), [_, slope]) in
            config.sites().zip(slopes.as_chunks::<2>().0).filter(|((own, _), _)| *own == layer)
        {
            let projections = config.projections(layer, site);
            for (projection, slope) in projections
                .iter()
                .zip(slope.clone().split_with_sizes(projections.iter().map(|each| each.outputs).collect(), 1))
            {
                let name = format!("{}.weight", projection.name);
                let (weight, slope) =
                    (weights.as_matrix(&name)?.cast(DType::F32).into_data(), slope.transpose().into_data());
                scores.push((
                    name,
                    site,
                    weight
                        .iter::<f32>()
                        .zip(slope.iter::<f32>())
                        .map(|(w, slope)| (w * slope).abs())
                        .collect_vec(),
                ));
            }
        }
        let count: usize =
            scores.iter().filter(|(_, site, _)| site.is_ffn()).map(|(.., scores)| scores.len()).sum();
        let mut all = scores.iter().flat_map(|(.., scores)| scores).copied().collect_vec();
        let least = *all.select_nth_unstable_by(count, |a, b| b.total_cmp(a)).1;
        packed.extend(scores.into_iter().map(|(name, _, scores)| {
            (name, Mask::pack(&scores.iter().map(|&score| score > least).collect_vec()))
        }));
        task.advance(1);
    }
    Ok(packed)
}
