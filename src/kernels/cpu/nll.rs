//! The NLL of target tokens, a bounded number of rows of logits at a time.

use burn::tensor::{Tensor, TensorData};
use rayon::prelude::*;

use super::Matrix;
use super::isa::vectorised;
use super::math::{Operand, exponentiate};
use super::pack::{Left, Right};
use super::product::{pieces, product, unchanged};
use super::view::{Dense, by_rows};

const ROWS: usize = 96;

pub fn nll<E: Operand>(x: Matrix, head: &Matrix, targets: &[u32], want_slope: bool) -> (Matrix, Option<Matrix>) {
    let device = x.device();
    let (x, head) = (Dense::new(x), Dense::of(head));
    let (x, head) = (x.view(), head.view());
    let (mut nll, mut slopes) = (Vec::new(), Vec::new());
    for rows in pieces(0..x.rows, ROWS) {
        let targets = &targets[rows.clone()];
        let mut logits = product::<E, f32>(&[vec![(Left::new(x.rows(rows)), Right::Transposed(head))]], None, unchanged);
        let each_row = logits.values_mut::<f32>().par_chunks_mut(head.rows).zip(targets);
        let (losses, totals): (Vec<f32>, Vec<f32>) = (each_row.map(|(logits, &target)| vectorised! {
            let logit = logits[target as usize];
            let (total, largest) = exponentiate(logits, 1.0);
            logits[target as usize] -= total;
            (total.ln() + (largest - logit), total)
        }))
        .unzip();
        nll.extend(losses);
        if want_slope {
            let unscaled = logits.view();
            let dlogits = by_rows::<E>(targets.len(), head.rows, |row, dlogits| vectorised! {
                let scale = 1.0 / totals[row];
                for (dlogit, unscaled) in dlogits.iter_mut().zip(unscaled.row::<f32>(row)) {
                    *dlogit = E::narrow(unscaled * scale);
                }
            });
            let terms = vec![(Left::new(dlogits.view()), Right::Plain(head))];
            slopes.push(product::<E, f32>(&[terms], None, unchanged).into_matrix());
        }
    }
    (Tensor::from_data(TensorData::new(nll, [x.rows, 1]), &device), want_slope.then(|| Tensor::cat(slopes, 0)))
}
