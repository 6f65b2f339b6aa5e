//! The optimiser, in place and in one pass over memory.

use itertools::izip;
use rayon::prelude::*;

use super::isa::vectorised;
use super::math::dot;
use super::view::Dense;
use super::{Cpu, Matrix};
use crate::kernels::{AdamW, Trained};

pub fn global_norm(matrices: &[Matrix]) -> f32 {
    let square = |matrix: &Matrix| {
        let dense = Dense::of(matrix);
        dense.values::<f32>().chunks(4096).map(|chunk| f64::from(vectorised!(dot(chunk, chunk)))).sum()
    };
    let squares: Vec<f64> = matrices.par_iter().map(square).collect();
    squares.iter().sum::<f64>().sqrt() as f32
}

pub fn step(trained: Vec<Trained<Cpu>>, gradients: Vec<Matrix>, step: AdamW) -> Vec<Trained<Cpu>> {
    let [kept, rate, variance_correction] = step.factors();
    let update = |(old, gradient): (Trained<Cpu>, Matrix)| {
        let [mut value, mut mean, mut variance, gradient] =
            [old.value, old.mean, old.variance, gradient].map(Dense::new);
        let each = izip!(
            value.values_mut::<f32>(),
            mean.values_mut::<f32>(),
            variance.values_mut::<f32>(),
            gradient.values::<f32>()
        );
        vectorised! {
            for (value, mean, variance, gradient) in each {
                let gradient = gradient * step.gradient_scale;
                *mean = *mean * AdamW::BETA1 + gradient * (1.0 - AdamW::BETA1);
                *variance = *variance * AdamW::BETA2 + gradient * gradient * (1.0 - AdamW::BETA2);
                *value = *value * kept - *mean * rate / ((*variance * variance_correction).sqrt() + AdamW::EPSILON);
            }
        }
        Trained { value: value.into_matrix(), mean: mean.into_matrix(), variance: variance.into_matrix() }
    };
    trained.into_par_iter().zip(gradients).map(update).collect()
}
