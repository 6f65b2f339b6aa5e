//! The kernels that work on one token at a time.

use itertools::izip;

use super::isa::vectorised;
use super::math::{Operand, convert, dot, sigmoid};
use super::output::by_rows;
use super::view::Dense;
use super::{Cpu, Matrix, Vector};
use crate::kernels::{Heads, Rotation};

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

#[inline(always)]
fn normalise<E: Operand>(x: &[f32], weight: &[f32], epsilon: f32, y: &mut [E]) {
    let scale = inverse_rms(x, epsilon);
    for (y, x, weight) in izip!(y, x, weight) {
        *y = E::narrow(x * scale * weight);
    }
}

#[inline(always)]
fn normalise_backward<E: Operand>(x: &[f32], weight: &[f32], epsilon: f32, dy: &[E], dx: &mut [f32]) {
    let scale = inverse_rms(x, epsilon);
    for (dx, dy, weight) in izip!(&mut *dx, dy, weight) {
        *dx = dy.widen() * weight;
    }
    let along = dot(dx, x) * scale * scale / x.len() as f32;
    for (dx, x) in izip!(dx, x) {
        *dx = (*dx - x * along) * scale;
    }
}

pub fn norm<E: Operand>(x: Matrix, weight: &Vector, epsilon: f32) -> Matrix {
    let (x, weight) = (Dense::new(x), Dense::of(weight));
    let (x, weight) = (x.view(), weight.values());
    by_rows::<E>(x.rows, x.columns, |row, y| vectorised!(normalise(x.row(row), weight, epsilon, y)))
        .into_matrix()
}

pub fn norm_backward<E: Operand>(x: Matrix, weight: &Vector, epsilon: f32, dy: Matrix) -> Matrix {
    let (x, weight, dy) = (Dense::new(x), Dense::of(weight), Dense::new(dy));
    let (x, weight, dy) = (x.view(), weight.values(), dy.view());
    by_rows(x.rows, x.columns, |row, dx| {
        vectorised!(normalise_backward::<E>(x.row(row), weight, epsilon, dy.row(row), dx))
    })
    .into_matrix()
}

pub fn norm_heads<E: Operand>(
    qkv: Matrix,
    heads: Heads,
    weights: &Matrix,
    epsilon: f32,
    dy: Option<Matrix>,
) -> Matrix {
    let (qkv, weights, dy) = (Dense::new(qkv), Dense::of(weights), dy.map(Dense::new));
    let (qkv, weights, dy) = (qkv.view(), weights.view(), dy.as_ref().map(Dense::view));
    by_rows::<E>(qkv.rows, qkv.columns, |row, y| {
        vectorised! {
            dy.unwrap_or(qkv).read_row(row, y);
            let (mut x, mut dx) = (vec![0.0; qkv.columns], vec![0.0; heads.size]);
            qkv.read_row(row, &mut x);
            for (head, x, y) in izip!(0..heads.query + heads.key_value, x.chunks(heads.size), y.chunks_mut(heads.size)) {
                let weight = weights.row(usize::from(head >= heads.query));
                if dy.is_some() {
                    normalise_backward(x, weight, epsilon, y, &mut dx);
                    convert(&dx, y);
                } else {
                    normalise(x, weight, epsilon, y);
                }
            }
        }
    })
    .into_matrix()
}

pub fn rotate<E: Operand>(qkv: Matrix, heads: Heads, rotation: &Rotation<Cpu>) -> Matrix {
    let dense = [Dense::new(qkv), Dense::of(&rotation.cos), Dense::of(&rotation.sin)];
    let [qkv, cos, sin] = dense.each_ref().map(Dense::view);
    let (turned, half) = (heads.query_width() + heads.key_width(), heads.size / 2);
    by_rows::<E>(qkv.rows, qkv.columns, |row, y| vectorised! {
        let (x, cos, sin) = (qkv.row::<E>(row), cos.row::<f32>(row), sin.row::<f32>(row));
        y[turned..].copy_from_slice(&x[turned..]);
        for (y, x) in y[..turned].chunks_exact_mut(heads.size).zip(x.chunks_exact(heads.size)) {
            let (y_first, y_second) = y.split_at_mut(half);
            for (y_first, y_second, first, second, cos, sin) in izip!(y_first, y_second, x, &x[half..], cos, sin) {
                *y_first = E::narrow(first.widen() * cos - second.widen() * sin);
                *y_second = E::narrow(second.widen() * cos + first.widen() * sin);
            }
        }
    })
    .into_matrix()
}

/// Burn's `slice_assign` would copy the whole cache.
pub fn store<E: Operand>(cache: Matrix, first: usize, qkv: Matrix) -> Matrix {
    let width = cache.dims()[1];
    let (mut cache, qkv) = (Dense::new(cache), Dense::new(qkv));
    let qkv = qkv.view();
    let stored = qkv.columns(qkv.columns - width..qkv.columns);
    let slots = &mut cache.values_mut::<E>()[first * width..][..qkv.rows * width];
    slots.chunks_exact_mut(width).enumerate().for_each(|(row, slot)| stored.read_row(row, slot));
    cache.into_matrix()
}

pub fn gate<E: Operand>(gate_up: Matrix) -> Matrix {
    let gate_up = Dense::new(gate_up);
    let gate_up = gate_up.view();
    by_rows::<E>(gate_up.rows, gate_up.columns / 2, |row, y| {
        vectorised! {
            let (gate, up) = gate_up.row::<E>(row).split_at(y.len());
            for (y, gate, up) in izip!(y, gate, up) {
                *y = E::narrow(gate.widen() * sigmoid(gate.widen()) * up.widen());
            }
        }
    })
    .into_matrix()
}

pub fn gate_backward<E: Operand>(gate_up: Matrix, dy: Matrix) -> Matrix {
    let (gate_up, dy) = (Dense::new(gate_up), Dense::new(dy));
    let (gate_up, dy) = (gate_up.view(), dy.view());
    by_rows::<E>(gate_up.rows, gate_up.columns, |row, dx| vectorised! {
        let ((gate, up), (dgate, dup)) = (gate_up.row::<E>(row).split_at(dy.columns), dx.split_at_mut(dy.columns));
        for (dgate, dup, gate, up, dy) in izip!(dgate, dup, gate, up, dy.row::<E>(row)) {
            let open = sigmoid(gate.widen());
            let active = gate.widen() * open;
            *dgate = E::narrow(dy.widen() * up.widen() * active.mul_add(1.0 - open, open));
            *dup = E::narrow(dy.widen() * active);
        }
    })
    .into_matrix()
}
