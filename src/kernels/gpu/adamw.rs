//! The optimiser, in place and in one pass over memory.

use burn::tensor::DType;
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::{Join, UNITS, across, array, cube, cubes, download, empty, own, units};
use crate::kernels::AdamW;

/// The cubes that share a matrix's sum of squares.
const SHARES: usize = 128;

#[cube(launch)]
fn square(values: &Array<f32>, sums: &mut Array<f32>, first: usize) {
    let mut sum = 0.0f32;
    for at in range_stepped(ABSOLUTE_POS, values.len(), SHARES * UNITS) {
        sum += values[at] * values[at];
    }
    let total = across(sum, Join::Sum);
    if UNIT_POS == 0 {
        sums[first + CUBE_POS] = total;
    }
}

pub fn global_norm<R: CubeRuntime>(matrices: Vec<CubeTensor<R>>) -> f32 {
    let sums = empty(&matrices[0], [1, matrices.len() * SHARES], DType::F32);
    for (index, matrix) in matrices.iter().enumerate() {
        square::launch(
            &sums.client,
            cubes(&sums, SHARES),
            cube(),
            array(matrix),
            array(&sums),
            index * SHARES,
        );
    }
    download::<R, f64>(sums).iter().sum::<f64>().sqrt() as f32
}

#[cube(launch)]
fn update(
    gradient: &Array<f32>,
    value: &mut Array<f32>,
    mean: &mut Array<f32>,
    variance: &mut Array<f32>,
    gradient_scale: f32,
    kept: f32,
    rate: f32,
    variance_correction: f32,
) {
    let at = ABSOLUTE_POS;
    if at < value.len() {
        let slope = gradient[at] * gradient_scale;
        let new_mean = mean[at] * comptime!(AdamW::BETA1) + slope * comptime!(1.0 - AdamW::BETA1);
        let new_variance =
            variance[at] * comptime!(AdamW::BETA2) + slope * slope * comptime!(1.0 - AdamW::BETA2);
        let spread = f32::sqrt(new_variance * variance_correction) + comptime!(AdamW::EPSILON);
        value[at] = value[at] * kept - new_mean * rate / spread;
        mean[at] = new_mean;
        variance[at] = new_variance;
    }
}

/// `state` is the value, its mean and its variance.
pub fn step<R: CubeRuntime>(
    state: [CubeTensor<R>; 3],
    gradient: CubeTensor<R>,
    step: AdamW,
) -> [CubeTensor<R>; 3] {
    let (state, [kept, rate, variance_correction]) = (state.map(own), step.factors());
    let (grid, [value, mean, variance]) =
        (units(&gradient, gradient.meta.num_elements()), state.each_ref().map(array));
    update::launch(
        &gradient.client,
        grid,
        cube(),
        array(&gradient),
        value,
        mean,
        variance,
        step.gradient_scale,
        kept,
        rate,
        variance_correction,
    );
    state
}
