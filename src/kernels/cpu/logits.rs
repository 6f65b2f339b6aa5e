//! What is made of logits: NLLs, and the choice of a token.

use burn::tensor::{Tensor, TensorData};
use rayon::prelude::*;

use super::Matrix;
use super::isa::vectorised;
use super::math::{Operand, exponentiate, largest};
use super::pack::{Left, Right};
use super::product::{pieces, product, unchanged};
use super::view::{Dense, by_rows};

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
