//! What all kernels share: their tensors, their grids, and sums across a cube.

use burn::tensor::{DType, TensorData};
use burn_cubecl::CubeRuntime;
use burn_cubecl::ops::{into_data_sync, numeric::empty_device_contiguous_dtype};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

/// The units of every cube.
pub const UNITS: usize = 128;

pub fn cube() -> CubeDim {
    CubeDim::new_1d(UNITS as u32)
}

/// At least this many cubes.
pub fn cubes<R: CubeRuntime>(on: &CubeTensor<R>, count: usize) -> CubeCount {
    units(on, count * UNITS)
}

/// Cubes with at least this many units in all.
pub fn units<R: CubeRuntime>(on: &CubeTensor<R>, count: usize) -> CubeCount {
    cubecl::calculate_cube_count_elemwise(&on.client, count, cube())
}

/// The widest vector of up to 16 bytes that divides `width`.
pub fn lanes(width: usize, dtype: DType) -> usize {
    (1 << width.trailing_zeros()).min(16 / dtype.size())
}

pub fn dims<R: CubeRuntime>(matrix: &CubeTensor<R>) -> [usize; 2] {
    matrix.meta.shape().dims()
}

pub fn array<R: CubeRuntime>(tensor: &CubeTensor<R>) -> ArrayArg<R> {
    tensor.clone().into_array_arg()
}

pub fn empty<R: CubeRuntime>(beside: &CubeTensor<R>, shape: [usize; 2], dtype: DType) -> CubeTensor<R> {
    empty_device_contiguous_dtype(beside.client.clone(), beside.device.clone(), shape.into(), dtype)
}

/// A tensor that may be changed in place: this one, unless another shares it.
pub fn own<R: CubeRuntime>(tensor: CubeTensor<R>) -> CubeTensor<R> {
    if tensor.can_mut() { tensor } else { burn_cubecl::kernel::into_contiguous(tensor.copy()) }
}

/// Burn's own upload would leave gaps between rows on CUDA.
pub fn upload<R: CubeRuntime>(data: TensorData, device: &R::Device) -> CubeTensor<R> {
    let client = R::client(device);
    let handle = client.create(data.bytes);
    CubeTensor::new_contiguous(client, device.clone(), data.shape, handle, data.dtype)
}

pub fn download<R: CubeRuntime, E: burn::tensor::Element>(tensor: CubeTensor<R>) -> Vec<E> {
    into_data_sync(tensor).iter().collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Join {
    Sum,
    Largest,
}

/// Joins a value from each unit of the cube, and gives each the result.
#[cube]
pub fn across(value: f32, #[comptime] join: Join) -> f32 {
    let unit = UNIT_POS as usize;
    let mut values = SharedMemory::<f32>::new(UNITS);
    values[unit] = value;
    #[unroll]
    for round in 0..comptime!(UNITS.ilog2() as usize) {
        let half = UNITS >> (round + 1);
        sync_cube();
        if unit < half {
            if comptime!(join == Join::Sum) {
                values[unit] += values[unit + half];
            } else {
                values[unit] = f32::max(values[unit], values[unit + half]);
            }
        }
    }
    sync_cube();
    let joined = values[0];
    // The compiler may give this memory to the next join.
    sync_cube();
    joined
}

#[cube]
pub fn sum_of_lanes<N: Size>(vector: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..vector.size() {
        sum += vector[lane];
    }
    sum
}

#[cube]
pub fn wide<E: Float, N: Size>(vector: Vector<E, N>) -> Vector<f32, N> {
    Vector::cast_from(vector)
}
