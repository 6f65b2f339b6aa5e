//! Attention over a packed batch. Scores exist for one tile of queries and one of keys at a time.
//!
//! The forward keeps the logarithm of each query's softmax total. The backward makes the weights
//! again from that, once tile by tile of queries and once tile by tile of keys, so that no two
//! cubes add to the same place.

use burn::tensor::DType;
use burn_cubecl::ops::numeric::zeros_client;
use burn_cubecl::{CubeRuntime, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::{UNITS, array, cube, cubes, dims, empty, units};
use super::plan::{Plan, Queries, Shape};
use super::tile::{GATHER, SCATTER, SCORE, Tile, multiply};

/// Less than any score. Shaders need not handle infinities.
const LOWEST: f32 = -1e30;
/// Stands for the place of a key that is not among a span's.
const NOWHERE: usize = 1 << 30;

/// Loads a tile's queries, or with `in_output` the gradients of their results.
#[cube]
fn load_queries<E: Float>(
    tile: &mut Tile<E>,
    source: &Array<E>,
    queries: &Queries,
    head: usize,
    #[comptime] in_output: bool,
    #[comptime] shape: Shape,
) {
    let width = comptime!(if in_output { shape.query_width() } else { shape.qkv_width() });
    for at in range_stepped(UNIT_POS as usize, queries.count() * shape.size, UNITS) {
        let (row, own_head) = queries.place(at / shape.size, head, in_output);
        tile.set(
            at / shape.size,
            at % shape.size,
            f32::cast_from(source[row * width + own_head * shape.size + at % shape.size]),
        );
    }
}

/// The reverse of [`load_queries`].
#[cube]
fn store_queries<E: Float>(
    tile: &Tile<f32>,
    target: &mut Array<E>,
    queries: &Queries,
    head: usize,
    #[comptime] in_output: bool,
    #[comptime] shape: Shape,
) {
    let width = comptime!(if in_output { shape.query_width() } else { shape.qkv_width() });
    for at in range_stepped(UNIT_POS as usize, queries.count() * shape.size, UNITS) {
        let (row, own_head) = queries.place(at / shape.size, head, in_output);
        target[row * width + own_head * shape.size + at % shape.size] =
            E::cast_from(tile.get(at / shape.size, at % shape.size));
    }
}

/// A tile of one head's keys, and of its values.
#[derive(CubeType)]
struct Memory<E: Float> {
    keys: Tile<E>,
    values: Tile<E>,
    head: usize,
    /// Of the rows that they are the last columns of.
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    shape: Shape,
}

#[cube]
impl<E: Float> Memory<E> {
    fn new(head: usize, #[comptime] width: usize, #[comptime] shape: Shape) -> Memory<E> {
        let keys = Tile::<E>::new(shape.side, shape.columns, shape.on_cores);
        Memory::<E> {
            keys,
            values: Tile::<E>::new(shape.side, shape.columns, shape.on_cores),
            head,
            width,
            shape,
        }
    }

    /// Where a row's key has this column, and where its value has.
    fn places(&self, row: usize, column: usize) -> (usize, usize) {
        let key_width = comptime!(self.shape.heads * self.shape.size);
        let value = (row + 1) * self.width - key_width + self.head * comptime!(self.shape.size) + column;
        (value - key_width, value)
    }

    fn load(&mut self, source: &Array<E>, key: usize, row: usize, column: usize) {
        let (key_at, value_at) = self.places(row, column);
        self.keys.set(key, column, f32::cast_from(source[key_at]));
        self.values.set(key, column, f32::cast_from(source[value_at]));
    }

    /// Loads the keys that `queries` see, from the `first` on. Any rows left keep what they held.
    fn gather(&mut self, source: &Array<E>, table: &Array<u32>, queries: &Queries, first: usize) {
        let size = comptime!(self.shape.size);
        let count = usize::min(queries.sees(queries.count() - 1) - first, comptime!(self.shape.side));
        for at in range_stepped(UNIT_POS as usize, count * size, UNITS) {
            self.load(source, at / size, table[queries.keys + first + at / size] as usize, at % size);
        }
    }
}

#[cube(launch)]
fn attend<E: Float>(
    qkv: &Array<E>,
    source: &Array<E>,
    table: &Array<u32>,
    output: &mut Array<E>,
    log_totals: &mut Array<f32>,
    tiles: usize,
    #[comptime] source_width: usize,
    #[comptime] shape: Shape,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS < tiles * shape.heads {
        let (unit, head) = (UNIT_POS as usize, CUBE_POS % shape.heads);
        let (side, scale) = comptime!((shape.side, shape.scale()));
        let queries = Queries::read(table, CUBE_POS / shape.heads, shape);
        let mut stacked = Tile::<E>::new(side, shape.columns, shape.on_cores);
        let mut memory = Memory::<E>::new(head, source_width, shape);
        let mut scores = Tile::<f32>::new(side, side, shape.on_cores);
        let mut weights = Tile::<E>::new(side, side, shape.on_cores);
        let mut results = Tile::<f32>::new(side, shape.columns, shape.on_cores);
        // The first units each follow one query's softmax: its largest score so far, its total, and
        // what the latest keys have made of the earlier ones' weight.
        let mut top = f32::new(LOWEST);
        let mut total = 0.0f32;
        let mut tops = SharedMemory::<f32>::new(side);
        let mut factors = SharedMemory::<f32>::new(side);
        sync_cube();
        load_queries(&mut stacked, qkv, &queries, head, false, shape);
        for first in range_stepped(0, queries.sees(queries.count() - 1), side) {
            memory.gather(source, table, &queries, first);
            sync_cube();
            multiply(&stacked, &memory.keys, &mut scores, SCORE);
            sync_cube();
            if unit < side {
                let before = top;
                for key in 0..side {
                    top = f32::max(
                        top,
                        select(queries.attends(unit, first + key), scores.get(unit, key) * scale, top),
                    );
                }
                tops[unit] = top;
                factors[unit] = f32::exp(f32::max(before - top, -80.0));
            }
            sync_cube();
            for at in range_stepped(unit, comptime!(side * side), UNITS) {
                let weight = f32::exp(scores.get(at / side, at % side) * scale - tops[at / side]);
                weights.set(
                    at / side,
                    at % side,
                    select(queries.attends(at / side, first + at % side), weight, 0.0),
                );
            }
            scale_rows(&mut results, &factors, shape);
            sync_cube();
            if unit < side {
                total *= factors[unit];
                for key in 0..side {
                    total += weights.get(unit, key);
                }
            }
            multiply(&weights, &memory.values, &mut results, GATHER);
            sync_cube();
        }
        if unit < queries.count() {
            let (row, own_head) = queries.place(unit, head, true);
            log_totals[row * comptime!(shape.heads * shape.group) + own_head] = top + f32::ln(total);
            factors[unit] = 1.0 / total;
        }
        sync_cube();
        scale_rows(&mut results, &factors, shape);
        sync_cube();
        store_queries(&results, output, &queries, head, true, shape);
    }
}

#[cube]
fn scale_rows(tile: &mut Tile<f32>, factors: &SharedMemory<f32>, #[comptime] shape: Shape) {
    for at in range_stepped(UNIT_POS as usize, comptime!(shape.side * shape.size), UNITS) {
        let scaled = tile.get(at / shape.size, at % shape.size) * factors[at / shape.size];
        tile.set(at / shape.size, at % shape.size, scaled);
    }
}

/// The results, and the logarithm of each query's total.
pub fn forward<R: CubeRuntime>(
    qkv: CubeTensor<R>,
    memory: CubeTensor<R>,
    plan: &Plan<R>,
) -> [CubeTensor<R>; 2] {
    let shape = plan.shape;
    let output = empty(&qkv, [plan.outputs, shape.query_width()], qkv.dtype);
    let log_totals = empty(&qkv, [plan.outputs, shape.heads * shape.group], DType::F32);
    attend::launch(
        &qkv.client,
        cubes(&qkv, plan.tiles * shape.heads),
        cube(),
        array(&qkv),
        array(&memory),
        array(&plan.table),
        array(&output),
        array(&log_totals),
        plan.tiles,
        dims(&memory)[1],
        shape,
        qkv.dtype.into(),
    );
    [output, log_totals]
}

/// For each query, the logarithm of its total, and the mean of its weights' gradients.
#[cube(launch)]
fn summarise<E: Float>(
    output: &Array<E>,
    dy: &Array<E>,
    log_totals: &Array<f32>,
    summaries: &mut Array<f32>,
    #[comptime] size: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < log_totals.len() {
        let mut mean = 0.0f32;
        for at in ABSOLUTE_POS * size..(ABSOLUTE_POS + 1) * size {
            mean += f32::cast_from(output[at]) * f32::cast_from(dy[at]);
        }
        summaries[2 * ABSOLUTE_POS] = log_totals[ABSOLUTE_POS];
        summaries[2 * ABSOLUTE_POS + 1] = mean;
    }
}

/// A tile of queries against one of keys, in the backward.
#[derive(CubeType)]
struct Meeting<E: Float> {
    stacked: Tile<E>,
    dresults: Tile<E>,
    memory: Memory<E>,
    scores: Tile<f32>,
    dweights: Tile<f32>,
    weights: Tile<E>,
    dscores: Tile<E>,
    #[cube(comptime)]
    shape: Shape,
}

#[cube]
impl<E: Float> Meeting<E> {
    fn new(head: usize, #[comptime] shape: Shape) -> Meeting<E> {
        Meeting::<E> {
            stacked: Tile::<E>::new(shape.side, shape.columns, shape.on_cores),
            dresults: Tile::<E>::new(shape.side, shape.columns, shape.on_cores),
            memory: Memory::<E>::new(head, comptime!(shape.qkv_width()), shape),
            scores: Tile::<f32>::new(shape.side, shape.side, shape.on_cores),
            dweights: Tile::<f32>::new(shape.side, shape.side, shape.on_cores),
            weights: Tile::<E>::new(shape.side, shape.side, shape.on_cores),
            dscores: Tile::<E>::new(shape.side, shape.side, shape.on_cores),
            shape,
        }
    }

    fn load(&mut self, qkv: &Array<E>, dy: &Array<E>, queries: &Queries) {
        load_queries(&mut self.stacked, qkv, queries, self.memory.head, false, self.shape);
        load_queries(&mut self.dresults, dy, queries, self.memory.head, true, self.shape);
    }

    /// Fills `weights` and `dscores`. A unit has one key of the tile, at `place` among the span's.
    fn weigh(&mut self, summaries: &Array<f32>, queries: &Queries, place: usize) {
        let (side, scale) = comptime!((self.shape.side, self.shape.scale()));
        sync_cube();
        multiply(&self.stacked, &self.memory.keys, &mut self.scores, SCORE);
        multiply(&self.dresults, &self.memory.values, &mut self.dweights, SCORE);
        sync_cube();
        for at in range_stepped(UNIT_POS as usize, comptime!(side * side), UNITS) {
            let (query, key) = (at / side, at % side);
            let mut weight = 0.0f32;
            let mut dscore = 0.0f32;
            if queries.attends(query, place) {
                let (row, own_head) = queries.place(query, self.memory.head, true);
                let summary = 2 * (row * comptime!(self.shape.heads * self.shape.group) + own_head);
                weight = f32::exp(self.scores.get(query, key) * scale - summaries[summary]);
                dscore = weight * (self.dweights.get(query, key) - summaries[summary + 1]) * scale;
            }
            self.weights.set(query, key, weight);
            self.dscores.set(query, key, dscore);
        }
        sync_cube();
    }
}

#[cube(launch)]
fn back_to_queries<E: Float>(
    qkv: &Array<E>,
    dy: &Array<E>,
    summaries: &Array<f32>,
    table: &Array<u32>,
    dx: &mut Array<E>,
    tiles: usize,
    #[comptime] shape: Shape,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS < tiles * shape.heads {
        let head = CUBE_POS % shape.heads;
        let queries = Queries::read(table, CUBE_POS / shape.heads, shape);
        let mut meeting = Meeting::<E>::new(head, shape);
        let mut dqueries = Tile::<f32>::new(shape.side, shape.columns, shape.on_cores);
        sync_cube();
        meeting.load(qkv, dy, &queries);
        for first in range_stepped(0, queries.sees(queries.count() - 1), shape.side) {
            meeting.memory.gather(qkv, table, &queries, first);
            meeting.weigh(summaries, &queries, first + UNIT_POS as usize % shape.side);
            multiply(&meeting.dscores, &meeting.memory.keys, &mut dqueries, GATHER);
            sync_cube();
        }
        store_queries(&dqueries, dx, &queries, head, false, shape);
    }
}

#[cube(launch)]
fn back_to_keys<E: Float>(
    qkv: &Array<E>,
    dy: &Array<E>,
    summaries: &Array<f32>,
    table: &Array<u32>,
    readers: &Array<u32>,
    dx: &mut Array<E>,
    rows: usize,
    #[comptime] shape: Shape,
    #[define(E)] _dtype: StorageType,
) {
    let (unit, tile) = (UNIT_POS as usize, CUBE_POS / shape.heads);
    let first = tile * shape.side;
    if first < rows {
        let elements = usize::min(rows - first, shape.side) * shape.size;
        let mut meeting = Meeting::<E>::new(CUBE_POS % shape.heads, shape);
        let mut dkeys = Tile::<f32>::new(shape.side, shape.columns, shape.on_cores);
        let mut dvalues = Tile::<f32>::new(shape.side, shape.columns, shape.on_cores);
        sync_cube();
        for at in range_stepped(unit, elements, UNITS) {
            meeting.memory.load(qkv, at / shape.size, first + at / shape.size, at % shape.size);
        }
        let row = first + unit % shape.side;
        let place = readers[usize::min(row, rows - 1)] as usize;
        for entry in readers[rows + tile] as usize..readers[rows + tile + 1] as usize {
            let queries = Queries::read(table, readers[entry] as usize, shape);
            let last = queries.sees(queries.count() - 1) - 1;
            let is_seen = table[queries.keys + usize::min(place, last)] as usize == row;
            meeting.load(qkv, dy, &queries);
            meeting.weigh(summaries, &queries, select(is_seen, place, NOWHERE));
            multiply(&meeting.dscores, &meeting.stacked, &mut dkeys, SCATTER);
            multiply(&meeting.weights, &meeting.dresults, &mut dvalues, SCATTER);
            sync_cube();
        }
        for at in range_stepped(unit, elements, UNITS) {
            let (key_at, value_at) = meeting.memory.places(first + at / shape.size, at % shape.size);
            dx[key_at] = E::cast_from(dkeys.get(at / shape.size, at % shape.size));
            dx[value_at] = E::cast_from(dvalues.get(at / shape.size, at % shape.size));
        }
    }
}

pub fn backward<R: CubeRuntime>(
    qkv: CubeTensor<R>,
    plan: &Plan<R>,
    [output, log_totals]: [CubeTensor<R>; 2],
    dy: CubeTensor<R>,
) -> CubeTensor<R> {
    let (client, shape, dtype, rows) = (&qkv.client, plan.shape, qkv.dtype.into(), dims(&qkv)[0]);
    let count = log_totals.meta.num_elements();
    let summaries = empty(&qkv, [count, 2], DType::F32);
    summarise::launch(
        client,
        units(&qkv, count),
        cube(),
        array(&output),
        array(&dy),
        array(&log_totals),
        array(&summaries),
        shape.size,
        dtype,
    );
    // A token that asks nothing leaves its query's gradient unwritten.
    let dx = if plan.outputs < rows {
        into_contiguous(zeros_client(client.clone(), qkv.device.clone(), dims(&qkv).into(), qkv.dtype))
    } else {
        empty(&qkv, dims(&qkv), qkv.dtype)
    };
    let grid = cubes(&qkv, plan.tiles * shape.heads);
    back_to_queries::launch(
        client,
        grid,
        cube(),
        array(&qkv),
        array(&dy),
        array(&summaries),
        array(&plan.table),
        array(&dx),
        plan.tiles,
        shape,
        dtype,
    );
    let grid = cubes(&qkv, rows.div_ceil(shape.side) * shape.heads);
    back_to_keys::launch(
        client,
        grid,
        cube(),
        array(&qkv),
        array(&dy),
        array(&summaries),
        array(&plan.table),
        array(plan.readers(rows)),
        array(&dx),
        rows,
        shape,
        dtype,
    );
    dx
}
