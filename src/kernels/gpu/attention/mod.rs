//! Attention over a packed batch. Scores exist for one tile of queries and one of keys at a time.
//!
//! The forward keeps the logarithm of each query's softmax total. The backward makes the weights
//! again from that, once tile by tile of queries and once tile by tile of keys, so that no two
//! cubes add to the same place. [`cores`] and [`plain`] have these three kernels each.

mod cores;
mod plain;
mod plan;
mod stages;
mod tile;

use burn::tensor::DType;
use burn_cubecl::ops::numeric::zeros_client;
use burn_cubecl::{CubeRuntime, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::{array, cube, cubes, dims, empty, lanes, sum_of_lanes, units, wide};
pub use plan::Plan;

/// Less than any score. Shaders need not handle infinities.
const LOWEST: f32 = -1e30;

/// Launches the kernel of this name that suits the shape, on a cube for each head of `count` tiles.
macro_rules! launch {
    ($kernel:ident, $qkv:expr, $shape:expr, [$($tensor:expr),+], $count:expr $(, $constant:expr)?) => {
        let (client, grid) = (&$qkv.client, cubes(&$qkv, $count * $shape.heads));
        if $shape.on_cores {
            cores::$kernel::launch(client, grid, cube(), array(&$qkv), $(array(&$tensor),)+ $count, $($constant,)? $shape);
        } else {
            let dtype = $qkv.dtype.into();
            plain::$kernel::launch(client, grid, cube(), array(&$qkv), $(array(&$tensor),)+ $count, $($constant,)? $shape, dtype);
        }
    };
}

/// The results, and the logarithm of each query's total.
pub fn forward<R: CubeRuntime>(
    qkv: CubeTensor<R>,
    source: CubeTensor<R>,
    plan: &Plan<R>,
) -> [CubeTensor<R>; 2] {
    let shape = plan.shape;
    let output = empty(&qkv, [plan.outputs, shape.query_width()], qkv.dtype);
    let log_totals = empty(&qkv, [plan.outputs, shape.heads * shape.group], DType::F32);
    launch!(attend, qkv, shape, [source, plan.table, output, log_totals], plan.tiles, dims(&source)[1]);
    [output, log_totals]
}

/// For each query, the logarithm of its total, and the mean of its weights' gradients.
#[cube(launch)]
fn summarise<E: Float, N: Size>(
    output: &Array<Vector<E, N>>,
    dy: &Array<Vector<E, N>>,
    log_totals: &Array<f32>,
    summaries: &mut Array<f32>,
    #[comptime] size: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < log_totals.len() {
        let mut mean = Vector::<f32, N>::new(0.0);
        #[unroll]
        for column in 0..size {
            let at = ABSOLUTE_POS * size + column;
            mean += wide(output[at]) * wide(dy[at]);
        }
        summaries[2 * ABSOLUTE_POS] = log_totals[ABSOLUTE_POS];
        summaries[2 * ABSOLUTE_POS + 1] = sum_of_lanes(mean);
    }
}

/// Adds up each tile's shares of the gradient of its keys and values: the last `stored` columns of `dx`.
#[cube(launch)]
fn add_shares<E: Float, N: Size>(
    sums: &Array<Vector<f32, N>>,
    firsts: &Array<u32>,
    dx: &mut Array<Vector<E, N>>,
    #[comptime] width: usize,
    #[comptime] stored: usize,
    #[comptime] side: usize,
    #[define(E)] _dtype: StorageType,
) {
    let at = (ABSOLUTE_POS / stored + 1) * width - stored + ABSOLUTE_POS % stored;
    if at < dx.len() {
        let length = comptime!(side * stored);
        let mut sum = Vector::<f32, N>::new(0.0);
        for share in firsts[ABSOLUTE_POS / length] as usize..firsts[ABSOLUTE_POS / length + 1] as usize {
            sum += sums[share * length + ABSOLUTE_POS % length];
        }
        dx[at] = Vector::cast_from(sum);
    }
}

pub fn backward<R: CubeRuntime>(
    qkv: CubeTensor<R>,
    plan: &Plan<R>,
    [output, log_totals]: [CubeTensor<R>; 2],
    dy: CubeTensor<R>,
) -> CubeTensor<R> {
    let (client, shape, [rows, width]) = (&qkv.client, plan.shape, dims(&qkv));
    let (count, lanes) = (log_totals.meta.num_elements(), lanes(shape.size, qkv.dtype));
    let summaries = empty(&qkv, [count, 2], DType::F32);
    summarise::launch(
        client,
        units(&qkv, count),
        cube(),
        lanes,
        array(&output),
        array(&dy),
        array(&log_totals),
        array(&summaries),
        shape.size / lanes,
        qkv.dtype.into(),
    );
    // A token that asks nothing leaves its query's gradient unwritten.
    let dx = if plan.outputs < rows {
        into_contiguous(zeros_client(client.clone(), qkv.device.clone(), dims(&qkv).into(), qkv.dtype))
    } else {
        empty(&qkv, dims(&qkv), qkv.dtype)
    };
    launch!(back_to_queries, qkv, shape, [dy, summaries, plan.table, dx], plan.tiles);
    let (readers, stored) = (plan.readers(rows), 2 * shape.key_width());
    let sums = empty(&qkv, [readers.shares * shape.side, stored], DType::F32);
    launch!(
        back_to_keys,
        qkv,
        shape,
        [dy, summaries, plan.table, readers.table, readers.places, sums],
        readers.shares
    );
    add_shares::launch(
        client,
        units(&qkv, rows * stored / lanes),
        cube(),
        lanes,
        array(&sums),
        array(&readers.firsts),
        array(&dx),
        width / lanes,
        stored / lanes,
        shape.side,
        qkv.dtype.into(),
    );
    dx
}
