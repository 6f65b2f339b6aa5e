//! Attention for any device, type and head size, with all its tiles in shared memory.

use cubecl::prelude::*;

use super::LOWEST;
use super::plan::{Queries, Reach, Shape, Share, key_start};
use super::tile::{GATHER, SCATTER, SCORE, Tile, multiply};
use crate::kernels::gpu::launch::UNITS;

/// Loads a tile's queries, or with `in_output` the gradients of their results.
#[cube]
fn load_queries<E: Float>(
    tile: &mut Tile,
    source: &Array<E>,
    queries: &Queries,
    #[comptime] in_output: bool,
    #[comptime] size: usize,
) {
    for at in range_stepped(UNIT_POS as usize, queries.count() * size, UNITS) {
        let value = source[queries.place(at / size, in_output) * size + at % size];
        tile.set(at / size, at % size, f32::cast_from(value));
    }
}

/// The reverse of [`load_queries`].
#[cube]
fn store_queries<E: Float>(
    tile: &Tile,
    target: &mut Array<E>,
    queries: &Queries,
    #[comptime] in_output: bool,
    #[comptime] size: usize,
) {
    for at in range_stepped(UNIT_POS as usize, queries.count() * size, UNITS) {
        target[queries.place(at / size, in_output) * size + at % size] =
            E::cast_from(tile.get(at / size, at % size));
    }
}

/// A tile of one head's keys, and of its values.
#[derive(CubeType)]
struct Memory {
    keys: Tile,
    values: Tile,
    head: usize,
    /// Of the rows that they are the last columns of.
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    shape: Shape,
}

#[cube]
impl Memory {
    fn new(head: usize, #[comptime] width: usize, #[comptime] shape: Shape) -> Memory {
        let keys = Tile::new(shape.side, shape.size);
        Memory { keys, values: Tile::new(shape.side, shape.size), head, width, shape }
    }

    fn load<E: Float>(&mut self, source: &Array<E>, key: usize, row: usize, column: usize) {
        let at = key_start(row, self.head, self.width, self.shape) + column;
        self.keys.set(key, column, f32::cast_from(source[at]));
        self.values.set(key, column, f32::cast_from(source[at + comptime!(self.shape.key_width())]));
    }

    /// Loads the keys that `queries` see, from the `first` on. Any rows left keep what they held.
    fn gather<E: Float>(&mut self, source: &Array<E>, table: &Array<u32>, queries: &Queries, first: usize) {
        let size = comptime!(self.shape.size);
        let count = usize::min(queries.seen().end - first, comptime!(self.shape.side));
        for at in range_stepped(UNIT_POS as usize, count * size, UNITS) {
            self.load::<E>(source, at / size, queries.key_row(table, first + at / size), at % size);
        }
    }
}

#[cube(launch)]
pub fn attend<E: Float>(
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
        let queries = Queries::read(table, CUBE_POS / shape.heads, head, shape);
        let mut stacked = Tile::new(side, shape.size);
        let mut memory = Memory::new(head, source_width, shape);
        let mut weights = Tile::new(side, side);
        let mut results = Tile::new(side, shape.size);
        // The first units each follow one query's softmax: its largest score so far, its total, and
        // what the latest keys have made of the earlier ones' weight.
        let mut top = f32::new(LOWEST);
        let mut total = 0.0f32;
        let mut factors = SharedMemory::<f32>::new(side);
        let seen = queries.seen_by(unit);
        sync_cube();
        load_queries(&mut stacked, qkv, &queries, false, shape.size);
        for first in range_stepped(queries.seen().start, queries.seen().end, side) {
            memory.gather::<E>(source, table, &queries, first);
            sync_cube();
            multiply(&stacked, &memory.keys, &mut weights, SCORE);
            sync_cube();
            if unit < side {
                let before = top;
                for key in 0..side {
                    top = f32::max(top, select(seen.has(first + key), weights.get(unit, key) * scale, top));
                }
                factors[unit] = f32::exp(f32::max(before - top, -80.0));
                total *= factors[unit];
                for key in 0..side {
                    let weight = f32::exp(weights.get(unit, key) * scale - top);
                    weights.set(unit, key, select(seen.has(first + key), weight, 0.0));
                    total += weights.get(unit, key);
                }
            }
            scale_rows(&mut results, &factors, shape);
            multiply(&weights, &memory.values, &mut results, GATHER);
            sync_cube();
        }
        if unit < queries.count() {
            log_totals[queries.place(unit, true)] = top + f32::ln(total);
            factors[unit] = 1.0 / total;
        }
        scale_rows(&mut results, &factors, shape);
        store_queries(&results, output, &queries, true, shape.size);
    }
}

#[cube]
fn scale_rows(tile: &mut Tile, factors: &SharedMemory<f32>, #[comptime] shape: Shape) {
    sync_cube();
    for at in range_stepped(UNIT_POS as usize, comptime!(shape.side * shape.size), UNITS) {
        let scaled = tile.get(at / shape.size, at % shape.size) * factors[at / shape.size];
        tile.set(at / shape.size, at % shape.size, scaled);
    }
    sync_cube();
}

/// A tile of queries against one of keys, in the backward.
#[derive(CubeType)]
struct Meeting {
    stacked: Tile,
    dresults: Tile,
    memory: Memory,
    weights: Tile,
    dscores: Tile,
    #[cube(comptime)]
    shape: Shape,
}

#[cube]
impl Meeting {
    fn new(head: usize, #[comptime] shape: Shape) -> Meeting {
        Meeting {
            stacked: Tile::new(shape.side, shape.size),
            dresults: Tile::new(shape.side, shape.size),
            memory: Memory::new(head, comptime!(shape.qkv_width()), shape),
            weights: Tile::new(shape.side, shape.side),
            dscores: Tile::new(shape.side, shape.side),
            shape,
        }
    }

    fn load<E: Float>(&mut self, qkv: &Array<E>, dy: &Array<E>, queries: &Queries) {
        load_queries(&mut self.stacked, qkv, queries, false, comptime!(self.shape.size));
        load_queries(&mut self.dresults, dy, queries, true, comptime!(self.shape.size));
    }

    /// Fills `weights` and `dscores`. A unit has one key of the tile, which these queries are `seeing`.
    fn weigh(&mut self, summaries: &Array<f32>, queries: &Queries, seeing: Reach) {
        let (side, scale) = comptime!((self.shape.side, self.shape.scale()));
        sync_cube();
        multiply(&self.stacked, &self.memory.keys, &mut self.weights, SCORE);
        multiply(&self.dresults, &self.memory.values, &mut self.dscores, SCORE);
        sync_cube();
        for at in range_stepped(UNIT_POS as usize, comptime!(side * side), UNITS) {
            let (query, key) = (at / side, at % side);
            let mut weight = 0.0f32;
            let mut dscore = 0.0f32;
            if seeing.has(query) {
                let summary = 2 * queries.place(query, true);
                weight = f32::exp(self.weights.get(query, key) * scale - summaries[summary]);
                dscore = weight * (self.dscores.get(query, key) - summaries[summary + 1]) * scale;
            }
            self.weights.set(query, key, weight);
            self.dscores.set(query, key, dscore);
        }
        sync_cube();
    }
}

#[cube(launch)]
pub fn back_to_queries<E: Float>(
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
        let queries = Queries::read(table, CUBE_POS / shape.heads, CUBE_POS % shape.heads, shape);
        let mut meeting = Meeting::new(queries.head, shape);
        let mut dqueries = Tile::new(shape.side, shape.size);
        sync_cube();
        meeting.load::<E>(qkv, dy, &queries);
        for first in range_stepped(queries.seen().start, queries.seen().end, shape.side) {
            let place = first + UNIT_POS as usize % shape.side;
            meeting.memory.gather::<E>(qkv, table, &queries, first);
            meeting.weigh(summaries, &queries, queries.seeing(table, queries.key_row(table, place), place));
            multiply(&meeting.dscores, &meeting.memory.keys, &mut dqueries, GATHER);
            sync_cube();
        }
        store_queries(&dqueries, dx, &queries, false, shape.size);
    }
}

#[cube(launch)]
pub fn back_to_keys<E: Float>(
    qkv: &Array<E>,
    dy: &Array<E>,
    summaries: &Array<f32>,
    table: &Array<u32>,
    readers: &Array<u32>,
    places: &Array<u32>,
    sums: &mut Array<f32>,
    shares: usize,
    #[comptime] shape: Shape,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS < shares * shape.heads {
        let (unit, head) = (UNIT_POS as usize, CUBE_POS % shape.heads);
        let (share, size) = (Share::read(readers, CUBE_POS / shape.heads), comptime!(shape.size));
        let elements = usize::min(places.len() - share.first_row, shape.side) * size;
        let mut meeting = Meeting::new(head, shape);
        let mut dkeys = Tile::new(shape.side, size);
        let mut dvalues = Tile::new(shape.side, size);
        sync_cube();
        for at in range_stepped(unit, elements, UNITS) {
            meeting.memory.load::<E>(qkv, at / size, share.first_row + at / size, at % size);
        }
        let row = share.first_row + unit % shape.side;
        let place = places[usize::min(row, places.len() - 1)] as usize;
        for entry in share.start..share.end {
            let queries = Queries::read(table, readers[entry] as usize, head, shape);
            meeting.load::<E>(qkv, dy, &queries);
            meeting.weigh(summaries, &queries, queries.seeing(table, row, place));
            multiply(&meeting.dscores, &meeting.stacked, &mut dkeys, SCATTER);
            multiply(&meeting.weights, &meeting.dresults, &mut dvalues, SCATTER);
            sync_cube();
        }
        for at in range_stepped(unit, elements, UNITS) {
            let row = CUBE_POS / shape.heads * shape.side + at / size;
            let key = key_start(row, head, comptime!(2 * shape.key_width()), shape) + at % size;
            sums[key] = dkeys.get(at / size, at % size);
            sums[key + comptime!(shape.key_width())] = dvalues.get(at / size, at % size);
        }
    }
}
