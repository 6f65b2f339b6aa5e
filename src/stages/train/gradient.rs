//! The loss of a batch and its gradient, shared among the team in passes that fit in memory.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::TensorData;
use itertools::Itertools;

use super::loss::{Loss, TERMS};
use crate::data::forest::{groups, shared_length};
use crate::kernels::autodiff::{Var, constant};
use crate::kernels::{Kernels, Matrix, Vector};
use crate::model::config::Site;
use crate::model::decoder::Decoder;
use crate::model::memory::Division;
use crate::model::responses::{Reading, Responses};
use crate::team;

pub struct Gradient<B: Kernels> {
    /// The mean over the batch's rows of each of the loss's terms.
    pub terms: Vec<f64>,
    /// One for each of the adapter's matrices, in order.
    pub matrices: Vec<Matrix<B>>,
}

/// Matrices. Each exchange waits for the device, and holds a copy of them.
const EXCHANGED_TOGETHER: usize = 32;

type Sums<B> = BTreeMap<((usize, Site), usize), Matrix<B>>;

pub fn gradient<B: Kernels, L: Loss>(
    decoder: &Decoder<B>,
    batch: &[usize],
    loss: &L,
    progress: f64,
    division: &Division,
) -> Gradient<B> {
    let rows = batch.iter().map(|&row| loss.exchanges(row)).collect_vec();
    let prompts = rows.iter().map(|exchanges| exchanges[0].prompt).collect_vec();
    let besides_prompt = |row: usize| {
        rows[row].iter().map(|each| each.tokens() - shared_length(each.prompt, prompts[row])).sum()
    };
    let device = &decoder.engine.device;
    let (mut sums, mut terms) = (Sums::new(), Matrix::<B>::zeros([1, TERMS.len()], device));
    for group in groups(&prompts, besides_prompt, division.pass_tokens) {
        let exchanges = group.iter().flat_map(|&row| &rows[row]).copied().collect_vec();
        let own = group.iter().map(|&place| batch[place]).collect_vec();
        let mut responses = Responses::new(&exchanges, Reading::Before, device);
        responses.teacher = teacher(loss, &own, device);
        backpropagate(decoder, &responses, &division.stretches, &mut sums, |nll| {
            let share =
                Var::cat(loss.terms(nll.reshape([group.len(), rows[0].len()]), &own, progress).into(), 1)
                    .sum_dim(0)
                    / batch.len() as f64;
            terms = terms.clone() + share.clone().inner();
            share.narrow(1, 0, 1)
        });
    }
    // A batch may leave a process without rows.
    let own = decoder.loras.iter().flat_map(|(&site, lora)| [((site, 0), &lora.a), ((site, 1), &lora.b)]);
    let own =
        own.map(|(key, matrix)| sums.remove(&key).unwrap_or_else(|| Matrix::zeros(matrix.dims(), device)));
    let mut matrices = own
        .chain([terms])
        .chunks(EXCHANGED_TOGETHER)
        .into_iter()
        .flat_map(|some| all_reduce(some.collect()))
        .collect_vec();
    Gradient { terms: matrices.pop().expect("they are last").into_data().iter().collect(), matrices }
}

/// The loss's teacher on all the response tokens of these rows, with zeros where it has no say.
fn teacher<B: Kernels>(loss: &impl Loss, rows: &[usize], device: &B::Device) -> Option<Matrix<B>> {
    let mut parts = Vec::new();
    for &row in rows {
        let slopes = Matrix::from_data(loss.teacher(row)?.clone(), device);
        let ([taught, width], exchanges) = (slopes.dims(), loss.exchanges(row));
        let tokens: usize = exchanges.iter().map(|each| each.response.len()).sum();
        parts.extend([Matrix::zeros([tokens - taught, width], device), slopes]);
    }
    Some(Matrix::cat(parts, 0))
}

fn all_reduce<B: Kernels>(own: Vec<Matrix<B>>) -> Vec<Matrix<B>> {
    if team::size() == 1 {
        return own;
    }
    let (shapes, device) = (own.iter().map(Matrix::dims).collect_vec(), own[0].device());
    let joined = Vector::cat(own.into_iter().map(|matrix| matrix.flatten(0, 1)).collect(), 0).into_data();
    let mut sums = team::sum(joined.as_slice().expect("gradients are f32")).into_iter();
    let next = |shape @ [rows, columns]: [usize; 2]| {
        Matrix::from_data(TensorData::new(sums.by_ref().take(rows * columns).collect(), shape), &device)
    };
    shapes.into_iter().map(next).collect()
}

/// Adds to `sums` the gradient of `objective`, a function of the responses' NLLs.
fn backpropagate<B: Kernels>(
    decoder: &Decoder<B>,
    responses: &Responses<B>,
    stretches: &[Range<usize>],
    sums: &mut Sums<B>,
    mut objective: impl FnMut(Var<B>) -> Var<B>,
) {
    let mut pass = decoder.pass(&responses.batch);
    let mut inputs = vec![decoder.embed(&responses.batch)];
    for (index, layers) in stretches[..stretches.len() - 1].iter().enumerate() {
        inputs.push(decoder.run(inputs[index].clone(), layers.clone(), &mut pass));
    }
    let mut downstream: Option<Matrix<B>> = None;
    for (layers, input) in stretches.iter().zip(inputs).rev() {
        let tracked = decoder.tracked(layers.clone());
        let input = input.set_require_grad(layers.start > 0);
        let output = tracked.run(input.clone(), layers.clone(), &mut pass);
        let mut gradients = match downstream {
            None => objective(responses.nll(&tracked, &output)).backward(),
            Some(downstream) => (output * constant(downstream)).sum().backward(),
        };
        downstream = input.grad_remove(&mut gradients);
        for (&site, lora) in &tracked.loras {
            for (factor, matrix) in [&lora.a, &lora.b].into_iter().enumerate() {
                let Some(gradient) = matrix.grad_remove(&mut gradients) else { continue };
                let sum =
                    sums.remove(&(site, factor)).into_iter().fold(gradient, |gradient, sum| sum + gradient);
                sums.insert((site, factor), sum);
            }
        }
    }
}
