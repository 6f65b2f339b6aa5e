//! The kernels that work on one token at a time. Their widths count vectors, not elements.

use burn::tensor::DType;
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::{
    Join, UNITS, across, array, cube, cubes, dims, empty, lanes, own, sum_of_lanes, units, wide,
};
use crate::kernels::Heads;

/// Of the row that this cube has.
#[cube]
fn inverse_rms<N: Size>(x: &Array<Vector<f32, N>>, epsilon: f32, #[comptime] width: usize) -> f32 {
    let mut squares = Vector::<f32, N>::new(0.0);
    for column in range_stepped(UNIT_POS as usize, width, UNITS) {
        let value = x[CUBE_POS * width + column];
        squares += value * value;
    }
    let count = comptime!((width * squares.size()) as f32);
    1.0 / f32::sqrt(across(sum_of_lanes(squares), Join::Sum) / count + epsilon)
}

#[cube(launch)]
fn norm_rows<E: Float, N: Size>(
    x: &Array<Vector<f32, N>>,
    weight: &Array<Vector<f32, N>>,
    y: &mut Array<Vector<E, N>>,
    epsilon: f32,
    #[comptime] width: usize,
    #[define(E)] _dtype: StorageType,
) {
    let start = CUBE_POS * width;
    if start < x.len() {
        let scale = Vector::new(inverse_rms(x, epsilon, width));
        for column in range_stepped(UNIT_POS as usize, width, UNITS) {
            y[start + column] = Vector::cast_from(x[start + column] * scale * weight[column]);
        }
    }
}

pub fn norm<R: CubeRuntime>(
    x: CubeTensor<R>,
    weight: CubeTensor<R>,
    epsilon: f32,
    dtype: DType,
) -> CubeTensor<R> {
    let ([rows, width], y) = (dims(&x), empty(&x, dims(&x), dtype));
    let lanes = lanes(width, DType::F32);
    norm_rows::launch(
        &x.client,
        cubes(&x, rows),
        cube(),
        lanes,
        array(&x),
        array(&weight),
        array(&y),
        epsilon,
        width / lanes,
        dtype.into(),
    );
    y
}

#[cube(launch)]
fn norm_rows_backward<E: Float, N: Size>(
    x: &Array<Vector<f32, N>>,
    weight: &Array<Vector<f32, N>>,
    dy: &Array<Vector<E, N>>,
    dx: &mut Array<Vector<f32, N>>,
    epsilon: f32,
    #[comptime] width: usize,
    #[define(E)] _dtype: StorageType,
) {
    let start = CUBE_POS * width;
    if start < x.len() {
        let scale = inverse_rms(x, epsilon, width);
        let mut dot = Vector::<f32, N>::new(0.0);
        for column in range_stepped(UNIT_POS as usize, width, UNITS) {
            dot += wide(dy[start + column]) * weight[column] * x[start + column];
        }
        let count = comptime!((width * dot.size()) as f32);
        let along = Vector::new(across(sum_of_lanes(dot), Join::Sum) * scale * scale / count);
        for column in range_stepped(UNIT_POS as usize, width, UNITS) {
            let at = start + column;
            dx[at] = (wide(dy[at]) * weight[column] - x[at] * along) * Vector::new(scale);
        }
    }
}

pub fn norm_backward<R: CubeRuntime>(
    x: CubeTensor<R>,
    weight: CubeTensor<R>,
    epsilon: f32,
    dy: CubeTensor<R>,
) -> CubeTensor<R> {
    let ([rows, width], dx) = (dims(&x), empty(&x, dims(&x), DType::F32));
    let lanes = lanes(width, DType::F32);
    norm_rows_backward::launch(
        &x.client,
        cubes(&x, rows),
        cube(),
        lanes,
        array(&x),
        array(&weight),
        array(&dy),
        array(&dx),
        epsilon,
        width / lanes,
        dy.dtype.into(),
    );
    dx
}

/// A unit has one head. `given` is `x` itself, or with `is_backward` the gradient of the result.
#[cube(launch)]
fn norm_each_head<E: Float, N: Size>(
    x: &Array<Vector<E, N>>,
    given: &Array<Vector<E, N>>,
    weights: &Array<Vector<f32, N>>,
    y: &mut Array<Vector<E, N>>,
    epsilon: f32,
    #[comptime] heads: (usize, usize, usize),
    #[comptime] is_backward: bool,
    #[define(E)] _dtype: StorageType,
) {
    let (query, key_value, size) = comptime!((heads.0, heads.1, heads.2));
    let (start, head) = (ABSOLUTE_POS * size, ABSOLUTE_POS % comptime!(query + 2 * key_value));
    if start < y.len() {
        let weight = select(head < query, 0usize, size);
        let mut squares = Vector::<f32, N>::new(0.0);
        let mut dot = Vector::<f32, N>::new(0.0);
        for column in 0..size {
            let value = wide(x[start + column]);
            squares += value * value;
            dot += wide(given[start + column]) * weights[weight + column] * value;
        }
        let count = comptime!((size * squares.size()) as f32);
        let scale = 1.0 / f32::sqrt(sum_of_lanes(squares) / count + epsilon);
        let along = Vector::new(select(is_backward, sum_of_lanes(dot) * scale * scale / count, 0.0));
        for at in start..start + size {
            if head < comptime!(query + key_value) {
                y[at] = Vector::cast_from(
                    (wide(given[at]) * weights[weight + at - start] - wide(x[at]) * along)
                        * Vector::new(scale),
                );
            } else {
                y[at] = given[at];
            }
        }
    }
}

pub fn norm_heads<R: CubeRuntime>(
    x: CubeTensor<R>,
    heads: Heads,
    weights: CubeTensor<R>,
    epsilon: f32,
    dy: Option<CubeTensor<R>>,
) -> CubeTensor<R> {
    let (y, lanes, given) =
        (empty(&x, dims(&x), x.dtype), lanes(heads.size, x.dtype), array(dy.as_ref().unwrap_or(&x)));
    let (grid, sizes) =
        (units(&x, x.meta.num_elements() / heads.size), (heads.query, heads.key_value, heads.size / lanes));
    norm_each_head::launch(
        &x.client,
        grid,
        cube(),
        lanes,
        array(&x),
        given,
        array(&weights),
        array(&y),
        epsilon,
        sizes,
        dy.is_some(),
        x.dtype.into(),
    );
    y
}

#[cube(launch)]
fn rotate_rows<E: Float, N: Size>(
    x: &Array<Vector<E, N>>,
    cos: &Array<Vector<f32, N>>,
    sin: &Array<Vector<f32, N>>,
    y: &mut Array<Vector<E, N>>,
    #[comptime] width: usize,
    #[comptime] turned: usize,
    #[comptime] half: usize,
    #[define(E)] _dtype: StorageType,
) {
    let at = ABSOLUTE_POS;
    if at < y.len() {
        let angle = at / width * half + at % half;
        if at % width >= turned {
            y[at] = x[at];
        } else if at % (2 * half) < half {
            y[at] = Vector::cast_from(wide(x[at]) * cos[angle] - wide(x[at + half]) * sin[angle]);
        } else {
            y[at] = Vector::cast_from(wide(x[at]) * cos[angle] + wide(x[at - half]) * sin[angle]);
        }
    }
}

pub fn rotate<R: CubeRuntime>(
    x: CubeTensor<R>,
    heads: Heads,
    cos: CubeTensor<R>,
    sin: CubeTensor<R>,
) -> CubeTensor<R> {
    let ([rows, width], y, lanes) = (dims(&x), empty(&x, dims(&x), x.dtype), lanes(heads.size / 2, x.dtype));
    let [width, turned, half] =
        [width, heads.query_width() + heads.key_width(), heads.size / 2].map(|size| size / lanes);
    rotate_rows::launch(
        &x.client,
        units(&x, rows * width),
        cube(),
        lanes,
        array(&x),
        array(&cos),
        array(&sin),
        array(&y),
        width,
        turned,
        half,
        x.dtype.into(),
    );
    y
}

#[cube(launch)]
fn store_rows<E: Float, N: Size>(
    qkv: &Array<Vector<E, N>>,
    cache: &mut Array<Vector<E, N>>,
    first: usize,
    #[comptime] width: usize,
    #[comptime] stored: usize,
    #[define(E)] _dtype: StorageType,
) {
    let source = (ABSOLUTE_POS / stored + 1) * width - stored + ABSOLUTE_POS % stored;
    if source < qkv.len() {
        cache[first * stored + ABSOLUTE_POS] = qkv[source];
    }
}

pub fn store<R: CubeRuntime>(cache: CubeTensor<R>, first: usize, qkv: CubeTensor<R>) -> CubeTensor<R> {
    let ([rows, width], stored, cache) = (dims(&qkv), dims(&cache)[1], own(cache));
    let lanes = lanes(width | stored, qkv.dtype);
    store_rows::launch(
        &qkv.client,
        units(&qkv, rows * stored / lanes),
        cube(),
        lanes,
        array(&qkv),
        array(&cache),
        first,
        width / lanes,
        stored / lanes,
        qkv.dtype.into(),
    );
    cache
}

#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    // Shaders need not handle infinities, and CUDA's vectors have no negation.
    Vector::new(1.0) / (Vector::new(1.0) + Vector::exp(min(Vector::new(0.0) - x, Vector::new(80.0))))
}

#[cube(launch, fast_math = FastMath::all())]
fn gate_rows<E: Float, N: Size>(
    gate_up: &Array<Vector<E, N>>,
    y: &mut Array<Vector<E, N>>,
    #[comptime] width: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < y.len() {
        let at = ABSOLUTE_POS + ABSOLUTE_POS / width * width;
        let gate = wide(gate_up[at]);
        y[ABSOLUTE_POS] = Vector::cast_from(gate * sigmoid(gate) * wide(gate_up[at + width]));
    }
}

pub fn gate<R: CubeRuntime>(x: CubeTensor<R>) -> CubeTensor<R> {
    let (rows, width) = (dims(&x)[0], dims(&x)[1] / 2);
    let (y, lanes) = (empty(&x, [rows, width], x.dtype), lanes(width, x.dtype));
    gate_rows::launch(
        &x.client,
        units(&x, rows * width / lanes),
        cube(),
        lanes,
        array(&x),
        array(&y),
        width / lanes,
        x.dtype.into(),
    );
    y
}

#[cube(launch, fast_math = FastMath::all())]
fn gate_rows_backward<E: Float, N: Size>(
    gate_up: &Array<Vector<E, N>>,
    dy: &Array<Vector<E, N>>,
    dx: &mut Array<Vector<E, N>>,
    #[comptime] width: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < dy.len() {
        let at = ABSOLUTE_POS + ABSOLUTE_POS / width * width;
        let gate = wide(gate_up[at]);
        let open = sigmoid(gate);
        let slope = open + gate * open * (Vector::new(1.0) - open);
        dx[at] = Vector::cast_from(wide(dy[ABSOLUTE_POS]) * wide(gate_up[at + width]) * slope);
        dx[at + width] = Vector::cast_from(wide(dy[ABSOLUTE_POS]) * gate * open);
    }
}

pub fn gate_backward<R: CubeRuntime>(x: CubeTensor<R>, dy: CubeTensor<R>) -> CubeTensor<R> {
    let ([rows, width], dx) = (dims(&dy), empty(&x, dims(&x), x.dtype));
    let lanes = lanes(width, x.dtype);
    gate_rows_backward::launch(
        &x.client,
        units(&x, rows * width / lanes),
        cube(),
        lanes,
        array(&x),
        array(&dy),
        array(&dx),
        width / lanes,
        x.dtype.into(),
    );
    dx
}
