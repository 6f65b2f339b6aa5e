//! Matrix products, which each runtime takes from the best library that it has.

use burn::tensor::DType;
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};

/// An operand lies row after row or is [`transposed`]. Sums are f32 until they are written.
pub trait Products: CubeRuntime {
    fn product(left: &CubeTensor<Self>, right: &CubeTensor<Self>, dtype: DType) -> CubeTensor<Self>;

    /// `sum + left · right`. Nothing else may share `sum`.
    fn add_product(
        sum: CubeTensor<Self>,
        left: &CubeTensor<Self>,
        right: &CubeTensor<Self>,
    ) -> CubeTensor<Self>;
}

pub fn transposed<R: CubeRuntime>(matrix: &CubeTensor<R>) -> CubeTensor<R> {
    let mut matrix = matrix.clone();
    matrix.meta.swap(0, 1);
    matrix
}
