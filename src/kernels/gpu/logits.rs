//! What is made of logits: NLLs, and the choice of a token. Each cube has one row, and the logits
//! never leave the device.

use burn::tensor::{DType, Tensor, TensorData};
use burn_cubecl::{BoolElement, CubeRuntime, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::{Join, UNITS, across, array, cube, cubes, dims, download, empty, upload};
use super::product::{Products, transposed};
use super::{Gpu, matrix, raw};

type Matrix<R, T> = crate::kernels::Matrix<Gpu<R, T>>;

/// The NLL holds up to this many logits at a time.
const CHUNK: usize = 1 << 24;

#[cube]
fn largest(logits: &Array<f32>, #[comptime] width: usize) -> f32 {
    let mut top = logits[CUBE_POS * width];
    for column in range_stepped(UNIT_POS as usize, width, UNITS) {
        top = f32::max(top, logits[CUBE_POS * width + column]);
    }
    across(top, Join::Largest)
}

#[cube(launch)]
fn nll_rows<E: Float>(
    logits: &Array<f32>,
    targets: &Array<u32>,
    nll: &mut Array<f32>,
    dlogits: &mut Array<E>,
    #[comptime] width: usize,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS < targets.len() {
        let start = CUBE_POS * width;
        let target = start + targets[CUBE_POS] as usize;
        let top = largest(logits, width);
        let mut sum = 0.0f32;
        for at in range_stepped(start + UNIT_POS as usize, start + width, UNITS) {
            sum += f32::exp(logits[at] - top);
        }
        let total = across(sum, Join::Sum);
        for at in range_stepped(start + UNIT_POS as usize, start + width, UNITS) {
            dlogits[at] = E::cast_from(f32::exp(logits[at] - top) / total - f32::cast_from(at == target));
        }
        if UNIT_POS == 0 {
            nll[CUBE_POS] = f32::ln(total) + (top - logits[target]);
        }
    }
}

pub fn nll<R: Products, T: BoolElement>(
    x: Matrix<R, T>,
    head: &Matrix<R, T>,
    targets: &[u32],
    want_slope: bool,
) -> (Matrix<R, T>, Option<Matrix<R, T>>) {
    let (width, head) = (head.dims()[0], raw(head.clone()));
    let rows = 1 << (CHUNK / width).max(1).ilog2();
    let chunk = |(x, targets): (Matrix<R, T>, &[u32])| {
        let logits = R::product(&raw(x), &transposed(&head), DType::F32);
        let (nll, dlogits) =
            (empty(&head, [targets.len(), 1], DType::F32), empty(&head, dims(&logits), head.dtype));
        let (grid, targets) = (cubes(&head, targets.len()), upload::<R>(targets.into(), &head.device));
        nll_rows::launch(
            &head.client,
            grid,
            cube(),
            array(&logits),
            array(&targets),
            array(&nll),
            array(&dlogits),
            width,
            head.dtype.into(),
        );
        (matrix(nll), want_slope.then(|| matrix(R::product(&dlogits, &head, DType::F32))))
    };
    let (nll, slopes): (Vec<_>, Vec<_>) =
        x.split(rows, 0).into_iter().zip(targets.chunks(rows)).map(chunk).unzip();
    (Tensor::cat(nll, 0), slopes.into_iter().collect::<Option<_>>().map(|slopes| Tensor::cat(slopes, 0)))
}

#[cube(launch)]
fn likeliest_rows(logits: &Array<f32>, tokens: &mut Array<u32>, #[comptime] width: usize) {
    if CUBE_POS < tokens.len() {
        let top = largest(logits, width);
        // A vocabulary is small enough for f32 to count it exactly.
        let mut from_end = 1.0f32;
        for column in range_stepped(UNIT_POS as usize, width, UNITS) {
            if logits[CUBE_POS * width + column] == top {
                from_end = f32::max(from_end, f32::cast_from(width - column));
            }
        }
        let first = width - usize::cast_from(across(from_end, Join::Largest));
        if UNIT_POS == 0 {
            tokens[CUBE_POS] = first as u32;
        }
    }
}

pub fn likeliest<R: CubeRuntime>(logits: CubeTensor<R>) -> Vec<u32> {
    let [rows, width] = dims(&logits);
    let tokens = empty(&logits, [1, rows], DType::U32);
    likeliest_rows::launch(
        &logits.client,
        cubes(&logits, rows),
        cube(),
        array(&logits),
        array(&tokens),
        width,
    );
    download(tokens)
}

/// Each unit sums a stretch of the row. The first then finds the stretch and the token.
#[cube(launch)]
fn sample_rows(
    logits: &Array<f32>,
    draws: &Array<f32>,
    tokens: &mut Array<u32>,
    temperature: f32,
    #[comptime] width: usize,
) {
    if CUBE_POS < tokens.len() {
        let (start, unit) = (CUBE_POS * width, UNIT_POS as usize);
        let stretch = comptime!(width.div_ceil(UNITS));
        let top = largest(logits, width);
        let mut sums = SharedMemory::<f32>::new(UNITS);
        let mut sum = 0.0f32;
        for column in unit * stretch..usize::min((unit + 1) * stretch, width) {
            sum += f32::exp((logits[start + column] - top) / temperature);
        }
        sums[unit] = sum;
        let mut left = draws[CUBE_POS] * across(sum, Join::Sum);
        if unit == 0 {
            let mut token = 0usize;
            while token + stretch < width && left >= sums[token / stretch] {
                left -= sums[token / stretch];
                token += stretch;
            }
            left -= f32::exp((logits[start + token] - top) / temperature);
            while token + 1 < width && left >= 0.0 {
                token += 1;
                left -= f32::exp((logits[start + token] - top) / temperature);
            }
            tokens[CUBE_POS] = token as u32;
        }
    }
}

pub fn sample<R: CubeRuntime>(logits: CubeTensor<R>, temperature: f32, draws: &[f32]) -> Vec<u32> {
    let [rows, width] = dims(&logits);
    let (tokens, draws) =
        (empty(&logits, [1, rows], DType::U32), upload::<R>(TensorData::from(draws), &logits.device));
    sample_rows::launch(
        &logits.client,
        cubes(&logits, rows),
        cube(),
        array(&logits),
        array(&draws),
        array(&tokens),
        temperature,
        width,
    );
    download(tokens)
}
