//! What is made of logits: NLLs, and the choice of a token.

use burn::tensor::{Tensor, TensorData};
use rayon::prelude::*;

use super::Matrix;
use super::isa::vectorised;
use super::math::{Operand, exponentiate, largest};
use super::output::by_rows;
use super::pack::{Left, Right};
use super::product::{pieces, product, unchanged};
use super::view::Dense;
use crate::kernels::Contrast;

/// The NLL holds this many rows of logits at a time.
const ROWS: usize = 96;

pub fn nll<E: Operand>(
    x: Matrix,
    head: &Matrix,
    targets: &[u32],
    want_slope: bool,
) -> (Matrix, Option<Matrix>) {
    let device = x.device();
    let (x, head) = (Dense::new(x), Dense::of(head));
    let (x, head) = (x.view(), head.view());
    let (mut nll, mut slopes) = (Vec::new(), Vec::new());
    for rows in pieces(0..x.rows, ROWS) {
        let targets = &targets[rows.clone()];
        let mut logits = product::<Left<E>, f32>(
            &[vec![(Left::new(x.rows(rows)), Right::Transposed(head))]],
            None,
            unchanged,
        );
        let each_row = logits.values_mut::<f32>().par_chunks_mut(head.rows).zip(targets);
        let (losses, totals): (Vec<f32>, Vec<f32>) = (each_row.map(|(logits, &target)| {
            vectorised! {
                let logit = logits[target as usize];
                let (total, largest) = exponentiate(logits, 1.0);
                logits[target as usize] -= total;
                (total.ln() + (largest - logit), total)
            }
        }))
        .unzip();
        nll.extend(losses);
        if want_slope {
            let unscaled = logits.view();
            let dlogits = by_rows::<E>(targets.len(), head.rows, |row, dlogits| {
                vectorised! {
                    let scale = 1.0 / totals[row];
                    for (dlogit, unscaled) in dlogits.iter_mut().zip(unscaled.row::<f32>(row)) {
                        *dlogit = E::narrow(unscaled * scale);
                    }
                }
            });
            let terms = vec![(Left::new(dlogits.view()), Right::Plain(head))];
            slopes.push(product::<Left<E>, f32>(&[terms], None, unchanged).into_matrix());
        }
    }
    (
        Tensor::from_data(TensorData::new(nll, [x.rows, 1]), &device),
        want_slope.then(|| Tensor::cat(slopes, 0)),
    )
}

pub fn contrast(rule: Contrast, with: Matrix, without: Matrix) -> Matrix {
    let ([rows, columns], with, without) = (with.dims(), Dense::new(with), Dense::new(without));
    let (with, without) = (with.view(), without.view());
    let mixed = by_rows::<f32>(rows, columns, |row, mixed| {
        let (with, without) = (with.row::<f32>(row), without.row::<f32>(row));
        // COIECD gives the lead only to tokens outside these bounds.
        let (weight, [low, high]) = match rule {
            Contrast::Cad => (1.0, [0.0; 2]),
            Contrast::AdaCad => (jensen_shannon(with, without), [0.0; 2]),
            Contrast::Coiecd => vectorised! {
                let (low, high) = (with.iter().copied().fold(f32::MAX, f32::min) + 4f32.ln(), largest(with) - 4f32.ln());
                (1.0, [low, if with.iter().filter(|&&logit| logit > high).count() > 1 { high } else { f32::MAX }])
            },
        };
        let is_everywhere = !matches!(rule, Contrast::Coiecd);
        vectorised! {
            for (mixed, &with, without) in itertools::izip!(mixed, with, without) {
                *mixed = with + if is_everywhere || with < low || with > high { weight * (with - without) } else { 0.0 };
            }
        }
    });
    mixed.into_matrix()
}

/// Of the distributions that these logits give, in nats.
fn jensen_shannon(a: &[f32], b: &[f32]) -> f32 {
    let [(p, p_total), (q, q_total)] = [a, b].map(|logits| {
        let mut weights = logits.to_vec();
        let total = vectorised!(exponentiate(&mut weights, 1.0)).0;
        (weights, total)
    });
    // A token adds less than its probability, so the unlikeliest need no logarithm.
    let pairs = p.iter().zip(&q).map(|(p, q)| (p / p_total, q / q_total)).filter(|(p, q)| p + q > 1e-10);
    let term = |own: f32, other: f32| if own > 0.0 { own * (2.0 * own / (own + other)).ln() } else { 0.0 };
    pairs.map(|(p, q)| f64::from(term(p, q) + term(q, p))).sum::<f64>() as f32 / 2.0
}

pub fn likeliest(logits: Matrix) -> Vec<u32> {
    let logits = Dense::new(logits);
    let first_largest = |row: &[f32]| {
        let largest = vectorised!(largest(row));
        row.iter().position(|&logit| logit == largest).unwrap_or(0) as u32
    };
    logits.values().par_chunks(logits.view().columns).map(first_largest).collect()
}

pub fn sample(logits: Matrix, temperature: f32, draws: &[f32]) -> Vec<u32> {
    let (columns, mut logits) = (logits.dims()[1], Dense::new(logits));
    let token = |(row, &draw): (&mut [f32], &f32)| {
        let mut left = f64::from(draw * vectorised!(exponentiate(row, 1.0 / temperature)).0);
        let passes = |&weight: &f32| {
            left -= f64::from(weight);
            left < 0.0
        };
        // Rounding may leave a little over, which goes to the likeliest.
        row.iter().position(passes).or_else(|| row.iter().position(|&weight| weight == 1.0)).unwrap_or(0)
            as u32
    };
    logits.values_mut().par_chunks_mut(columns).zip(draws).map(token).collect()
}
