//! A frozen linear with LoRA. The B of each projection lies on the diagonal of one matrix, so that
//! all of a linear's projections share each product.

use burn::tensor::DType;
use burn_cubecl::{BoolElement, CubeRuntime, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::{array, cube, dims, empty, lanes, units, wide};
use super::product::{Products, transposed};
use super::{Gpu, matrix, raw};
use crate::kernels::{Linear, Lora, LoraTrace};

type Matrix<R, T> = crate::kernels::Matrix<Gpu<R, T>>;
type Factors<R, T> = [Matrix<R, T>; 2];
type Trace<R, T> = LoraTrace<Gpu<R, T>>;

/// What becomes of a matrix `x`: `x ⊙ gain + bias + residual`.
struct Finish<R: CubeRuntime> {
    gain: Option<CubeTensor<R>>,
    bias: Option<CubeTensor<R>>,
    residual: Option<CubeTensor<R>>,
}

#[cube(launch)]
fn finish<I: Float, O: Float, N: Size>(
    x: &Array<Vector<I, N>>,
    gain: ComptimeOption<Array<Vector<f32, N>>>,
    bias: ComptimeOption<Array<Vector<f32, N>>>,
    residual: ComptimeOption<Array<Vector<f32, N>>>,
    y: &mut Array<Vector<O, N>>,
    #[comptime] width: usize,
    #[define(I, O)] _dtypes: [StorageType; 2],
) {
    let at = ABSOLUTE_POS;
    if at < y.len() {
        let mut sum = wide(x[at]);
        #[comptime]
        if let ComptimeOption::Some(gain) = gain {
            sum *= gain[at % width];
        }
        #[comptime]
        if let ComptimeOption::Some(bias) = bias {
            sum += bias[at % width];
        }
        #[comptime]
        if let ComptimeOption::Some(residual) = residual {
            sum += residual[at];
        }
        y[at] = Vector::cast_from(sum);
    }
}

impl<R: CubeRuntime> Finish<R> {
    const NONE: Self = Self { gain: None, bias: None, residual: None };

    fn apply(self, x: CubeTensor<R>, dtype: DType) -> CubeTensor<R> {
        let terms = [self.gain, self.bias, self.residual];
        if x.dtype == dtype && terms.iter().all(Option::is_none) {
            return x;
        }
        let ([rows, width], y) = (dims(&x), empty(&x, dims(&x), dtype));
        let (lanes, [gain, bias, residual]) =
            (lanes(width, DType::F32), terms.map(|term| term.as_ref().map(array)));
        finish::launch(
            &x.client,
            units(&x, rows * width / lanes),
            cube(),
            lanes,
            array(&x),
            gain.into(),
            bias.into(),
            residual.into(),
            array(&y),
            width / lanes,
            [x.dtype.into(), dtype.into()],
        );
        y
    }
}

/// Where the second and the third projection start among a linear's outputs.
type Starts = (usize, usize);

/// Goes from B's side by side to B's on a diagonal, or with `back` the other way.
#[cube(launch)]
fn move_blocks<I: Float, O: Float>(
    from: &Array<I>,
    to: &mut Array<O>,
    scale: f32,
    #[comptime] shape: (usize, usize),
    #[comptime] starts: Starts,
    #[comptime] back: bool,
    #[define(I, O)] _dtypes: [StorageType; 2],
) {
    let at = ABSOLUTE_POS;
    let width = comptime!(shape.1);
    let block = comptime!(shape.0 * shape.1);
    if at < to.len() {
        let part = usize::cast_from(at % width >= comptime!(starts.0))
            + usize::cast_from(at % width >= comptime!(starts.1));
        let mut value = 0.0f32;
        if back {
            value = f32::cast_from(from[part * block + at]);
        } else if at / block == part {
            value = f32::cast_from(from[at % block]);
        }
        to[at] = O::cast_from(value * scale);
    }
}

fn moved<R: CubeRuntime>(
    from: CubeTensor<R>,
    widths: &[usize],
    scale: f32,
    back: bool,
    dtype: DType,
) -> CubeTensor<R> {
    assert!(widths.len() <= 3, "a linear has at most three projections");
    let [rows, width] = dims(&from);
    let (rank, rows) =
        if back { (rows / widths.len(), rows / widths.len()) } else { (rows, rows * widths.len()) };
    let (to, starts) = (empty(&from, [rows, width], dtype), (widths[0], widths.iter().take(2).sum()));
    move_blocks::launch(
        &from.client,
        units(&from, rows * width),
        cube(),
        array(&from),
        array(&to),
        scale,
        (rank, width),
        starts,
        back,
        [from.dtype.into(), dtype.into()],
    );
    to
}

/// The trace holds the factors as they were multiplied: A in the operand type, and B on its
/// diagonal with the scale.
pub fn forward<R: Products, T: BoolElement>(
    x: Matrix<R, T>,
    linear: &Linear<Gpu<R, T>>,
    lora: Option<Lora<Gpu<R, T>>>,
    residual: Option<Matrix<R, T>>,
    dtype: DType,
) -> (Matrix<R, T>, Option<Trace<R, T>>) {
    let (x, weight) = (raw(x), transposed(&raw(linear.weights[0].clone())));
    // The residual stream has its own pass over memory, so products need not be written in its type.
    let written = if residual.is_some() { x.dtype } else { dtype };
    let with_lora = |Lora { a, b, scale }| {
        let (a, b) =
            (Finish::NONE.apply(raw(a), x.dtype), moved(raw(b), &linear.widths, scale, false, x.dtype));
        let low = R::product(&x, &transposed(&a), x.dtype);
        (
            R::add_product(R::product(&low, &b, written), &x, &weight),
            Some(LoraTrace { lora: Lora { a: matrix(a), b: matrix(b), scale }, low: matrix(low) }),
        )
    };
    let (y, trace) = lora.map_or_else(|| (R::product(&x, &weight, written), None), with_lora);
    let [gain, bias] = [&linear.gain, &linear.bias].map(|vector| vector.clone().map(raw));
    (matrix(Finish { gain, bias, residual: residual.map(raw) }.apply(y, dtype)), trace)
}

pub fn backward<R: Products, T: BoolElement>(
    linear: &Linear<Gpu<R, T>>,
    LoraTrace { lora, low }: LoraTrace<Gpu<R, T>>,
    x: Matrix<R, T>,
    dy: Matrix<R, T>,
    want_dx: bool,
) -> (Option<Matrix<R, T>>, Factors<R, T>) {
    let [x, low, a, b] = [x, low, lora.a, lora.b].map(raw);
    let dy = Finish { gain: linear.gain.clone().map(raw), ..Finish::NONE }.apply(raw(dy), x.dtype);
    let dlow = R::product(&dy, &transposed(&b), x.dtype);
    let db = R::product(&transposed(&low), &dy, DType::F32);
    let db = moved(db, &linear.widths, lora.scale, true, DType::F32);
    let da = R::product(&transposed(&dlow), &x, DType::F32);
    let weight = raw(linear.weights[0].clone());
    let dx = want_dx.then(|| R::add_product(R::product(&dlow, &a, x.dtype), &dy, &weight));
    (dx.map(matrix), [da, db].map(matrix))
}
