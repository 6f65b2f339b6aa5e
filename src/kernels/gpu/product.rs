//! Matrix products, from CubeCL's library.

use burn::tensor::DType;
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use cubek::matmul::components::tile::TileMatmulKind;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::{Strategy, launch_ref};
use cubek::matmul::routines::{BlueprintStrategy, ordered_double_buffering::OrderedSelectionArgs};
use cubek::std::InputBinding;

use super::launch::{dims, empty};

pub fn transposed<R: CubeRuntime>(matrix: &CubeTensor<R>) -> CubeTensor<R> {
    let mut matrix = matrix.clone();
    matrix.meta.swap(0, 1);
    matrix
}

/// bf16 operands go to the tensor cores. f32 ones do not, since those would round them.
pub fn product<R: CubeRuntime>(left: &CubeTensor<R>, right: &CubeTensor<R>, dtype: DType) -> CubeTensor<R> {
    let ([rows, depth], columns) = (dims(left), dims(right)[1]);
    let (output, is_bf16) = (empty(left, [rows, columns], dtype), left.dtype == DType::BF16);
    let large = OrderedSelectionArgs {
        partition_k: Some(2),
        row_count: Some(8),
        rows_per_plane: Some(2),
        tile_matmul: TileMatmulKind::Mma,
    };
    // The first that the device and the shapes allow.
    let strategies = [
        (is_bf16 && rows.min(depth).min(columns) >= 512)
            .then_some(Strategy::OrderedDoubleMma(BlueprintStrategy::Inferred(large))),
        is_bf16.then(|| Strategy::SimpleCyclicCmma(Default::default())),
        Some(Strategy::SimpleUnit(Default::default())),
        Some(Strategy::Naive),
    ];
    let types = MatmulGlobalElems { lhs: left.dtype.into(), rhs: right.dtype.into(), out: dtype.into() };
    let launched = strategies.iter().flatten().any(|strategy| {
        let [left, right] =
            [left, right].map(|side| InputBinding::new(side.clone().binding(), side.dtype.into()));
        launch_ref(
            strategy,
            &output.client,
            left,
            right,
            output.clone().binding(),
            &mut MatmulElems::from_globals(&types),
        )
        .is_ok()
    });
    assert!(launched, "this device cannot multiply {rows} × {depth} by {depth} × {columns}");
    output
}
