//! A frozen linear with LoRA. Gain, bias and residual are applied as the sums leave the product.

use super::isa::vectorised;
use super::math::Operand;
use super::output::by_rows;
use super::pack::{Left, Right};
use super::product::{Prepared, pieces, product, unchanged};
use super::view::Dense;
use super::{Cpu, Matrix, Vector};
use crate::kernels::{Linear, Lora, LoraTrace};

fn scaled(scale: f32) -> impl Fn(usize, usize, &mut [f32]) + Sync {
    #[inline(always)]
    move |_, _, sums| sums.iter_mut().for_each(|sum| *sum *= scale)
}

/// From activations in `E` to those in `O`, by products of the kind `P`.
pub fn forward<E: Operand, P: Prepared, O: Operand>(
    x: Matrix,
    linear: &Linear<Cpu>,
    lora: Option<Lora<Cpu>>,
    residual: Option<Matrix>,
) -> (Matrix, Option<LoraTrace<Cpu>>) {
    let input = P::whole(&Dense::new(x));
    let update = lora.as_ref().map(|lora| {
        let (a, rank) = (Dense::of(&lora.a), lora.b.dims()[0]);
        let low =
            product::<_, E>(&[vec![(input.factor(), Right::Transposed(a.view()))]], None, scaled(lora.scale));
        let parts: Vec<_> = pieces(0..a.view().rows, rank).map(|part| P::new(&low, part)).collect();
        (low, parts, Dense::of(&lora.b))
    });
    let weights: Vec<Dense> = linear.weights.iter().map(Dense::of).collect();
    let parts: Vec<_> = (linear.parts().zip(&weights).enumerate())
        .map(|(part, (columns, weight))| {
            let update = update
                .as_ref()
                .map(|(_, low, b)| (low[part].factor(), Right::Plain(b.view().columns(columns))));
            update.into_iter().chain([(input.factor(), Right::Transposed(weight.view()))]).collect()
        })
        .collect();

    let dense =
        [linear.gain.as_ref().map(Dense::of), linear.bias.as_ref().map(Dense::of), residual.map(Dense::new)];
    let [gain, bias, residual] = dense.each_ref().map(|dense| dense.as_ref().map(Dense::values::<f32>));
    let width = linear.widths.iter().sum::<usize>();
    let y = product::<_, O>(
        &parts,
        None,
        #[inline(always)]
        |row, column, sums| {
            if let Some(gain) = gain {
                sums.iter_mut().zip(&gain[column..]).for_each(|(sum, gain)| *sum *= gain);
            }
            if let Some(bias) = bias {
                sums.iter_mut().zip(&bias[column..]).for_each(|(sum, bias)| *sum += bias);
            }
            if let Some(residual) = residual {
                sums.iter_mut()
                    .zip(&residual[row * width + column..])
                    .for_each(|(sum, residual)| *sum += residual);
            }
        },
    );
    let trace =
        lora.zip(update.as_ref()).map(|(lora, (low, ..))| LoraTrace { lora, low: low.clone().into_matrix() });
    (y.into_matrix(), trace)
}

/// `gain ⊙ dy` as an operand.
fn operand<E: Operand>(dy: Matrix, gain: Option<&Vector>) -> Dense {
    let (dy, gain) = (Dense::new(dy), gain.map(Dense::of));
    let view = dy.view();
    if view.dtype == E::dtype() && gain.is_none() {
        return dy;
    }
    by_rows::<E>(view.rows, view.columns, |row, target| {
        vectorised! {
            view.read_row(row, target);
            if let Some(gain) = &gain {
                for (value, gain) in target.iter_mut().zip(gain.values::<f32>()) {
                    *value = E::narrow(value.widen() * gain);
                }
            }
        }
    })
}

/// The input's gradient takes products of the kind `Q`, which may be less exact than `P`.
pub fn backward<E: Operand, P: Prepared, Q: Prepared>(
    linear: &Linear<Cpu>,
    LoraTrace { lora, low }: LoraTrace<Cpu>,
    x: Matrix,
    dy: Matrix,
    want_dx: bool,
) -> (Option<Matrix>, [Matrix; 2]) {
    let dense = [
        operand::<E>(dy, linear.gain.as_ref()),
        Dense::new(x),
        Dense::new(low),
        Dense::new(lora.a),
        Dense::new(lora.b),
    ];
    let [dy, x, low, a, b] = dense.each_ref().map(Dense::view);
    let columns: Vec<_> = linear.parts().collect();
    // Tokens that no loss depends on, such as those of a row whose hinge is at zero, cost no products.
    let live: Vec<bool> = (0..dy.rows).map(|row| is_live(dy.row::<E>(row))).collect();

    let dlow = {
        let parts: Vec<_> = columns.iter().map(|columns| P::new(&dense[0], columns.clone())).collect();
        let through_b = parts
            .iter()
            .zip(&columns)
            .map(|(dy, columns)| vec![(dy.factor(), Right::Transposed(b.columns(columns.clone())))]);
        product::<_, E>(&through_b.collect::<Vec<_>>(), Some(&live), scaled(lora.scale))
    };
    let (da, db) = rayon::join(
        || {
            let mut buffer = Vec::new();
            product::<Left<E>, f32>(
                &[vec![(Left::transposed(dlow.view(), &mut buffer), Right::Plain(x))]],
                None,
                unchanged,
            )
        },
        || {
            let mut buffer = Vec::new();
            let low = Left::transposed(low, &mut buffer);
            let parts = columns.iter().enumerate().map(|(part, columns)| {
                vec![(
                    low.part(part * b.rows..(part + 1) * b.rows, 0..dy.rows),
                    Right::Plain(dy.columns(columns.clone())),
                )]
            });
            product::<Left<E>, f32>(&parts.collect::<Vec<_>>(), None, unchanged)
        },
    );
    let dx = want_dx.then(|| {
        let weights: Vec<Dense> = linear.weights.iter().map(Dense::of).collect();
        let parts = columns.into_iter().map(|columns| Q::new(&dense[0], columns));
        let lefts: Vec<_> = std::iter::once(Q::whole(&dlow)).chain(parts).collect();
        let rights = std::iter::once(a).chain(weights.iter().map(Dense::view)).map(Right::Plain);
        product::<_, E>(&[lefts.iter().map(Q::factor).zip(rights).collect()], Some(&live), unchanged)
            .into_matrix()
    });
    (dx, [da.into_matrix(), db.into_matrix()])
}

fn is_live<E: Operand>(row: &[E]) -> bool {
    row.chunks(32).any(|chunk| chunk.iter().fold(false, |live, value| live | (value.widen() != 0.0)))
}
