//! Attention in bf16 on NVIDIA's tensor cores, after FlashAttention-2: a cube's own tile and all its
//! sums stay in registers, while the tiles that it meets pass through [`Stages`].

use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;
use half::bf16;

use super::LOWEST;
use super::plan::{Queries, Reach, Shape, Share, key_start};
use super::stages::{Pair, Piece, SIDE, Stages, column, filled, half, own_row, plane_row, store, zeros};

/// The keys that each of this unit's two queries sees.
#[cube]
fn seen_by_own(queries: &Queries) -> Sequence<Reach> {
    let mut seen = Sequence::new();
    seen.push(queries.seen_by(own_row(0usize)));
    seen.push(queries.seen_by(own_row(1usize)));
    seen
}

/// Waits for the tile of keys from the `first` on, sends for the next, and says where this one lies.
/// Even the first has to wait: other planes may still be reading their own rows from the second stage.
#[cube]
fn next_keys(
    stages: &mut Stages,
    source: &Array<Piece>,
    table: &Array<u32>,
    queries: &Queries,
    first: usize,
    #[comptime] width: usize,
) -> usize {
    let stage = (first - queries.seen().start) / SIDE % 2;
    stages.wait();
    if first + SIDE < queries.seen().end {
        stages.fetch_keys(1 - stage, source, table, queries, first + SIDE, width);
    }
    stage * 2 * SIDE
}

#[cube(launch, fast_math = FastMath::all())]
pub fn attend(
    qkv: &Array<Piece>,
    source: &Array<Piece>,
    table: &Array<u32>,
    output: &mut Array<Pair<bf16>>,
    log_totals: &mut Array<f32>,
    tiles: usize,
    #[comptime] source_width: usize,
    #[comptime] shape: Shape,
) {
    if CUBE_POS < tiles * shape.heads {
        let scale = comptime!(shape.scale());
        // Later tiles see more keys, so they start first.
        let queries = Queries::read(table, tiles - 1 - CUBE_POS / shape.heads, CUBE_POS % shape.heads, shape);
        let mut stages = Stages::new(shape);
        stages.fetch_queries(1, qkv, &queries, false);
        stages.fetch_keys(0, source, table, &queries, queries.seen().start, source_width);
        stages.wait();
        let (own, seen) = (stages.own(0usize), seen_by_own(&queries));
        let mut results = zeros(shape.size);
        // For each of the two queries, its largest score so far and this unit's part of its total.
        // The first starts far above a masked score, which must weigh nothing even if all so far are masked.
        let mut tops = filled(2usize, comptime!(LOWEST / 2.0));
        let mut totals = filled(2usize, 0.0);
        for first in range_stepped(queries.seen().start, queries.seen().end, SIDE) {
            let keys = next_keys(&mut stages, source, table, &queries, first, source_width);
            if plane_row() < queries.count() {
                let mut weights = stages.score(&own, keys, SIDE);
                #[unroll]
                for own_half in 0..2usize {
                    let mut top = tops[own_half];
                    #[unroll]
                    for nth in 0..comptime!(SIDE / 2) {
                        if comptime!(half(nth) == own_half) {
                            let is_seen = seen.index(own_half).has(first + column(nth));
                            weights[nth] = select(is_seen, weights[nth], LOWEST);
                            top = f32::max(top, weights[nth]);
                        }
                    }
                    top = f32::max(top, plane_shuffle_xor(top, 1));
                    top = f32::max(top, plane_shuffle_xor(top, 2));
                    let factor = f32::exp((tops[own_half] - top) * scale);
                    tops[own_half] = top;
                    totals[own_half] *= factor;
                    #[unroll]
                    for nth in 0..comptime!(SIDE / 2) {
                        if comptime!(half(nth) == own_half) {
                            weights[nth] = f32::exp(weights[nth] * scale - top * scale);
                            totals[own_half] += weights[nth];
                        }
                    }
                    #[unroll]
                    for nth in 0..comptime!(shape.size / 2) {
                        if comptime!(half(nth) == own_half) {
                            results[nth] *= factor;
                        }
                    }
                }
                stages.gather(&weights, keys + SIDE, &mut results, SIDE);
            }
        }
        #[unroll]
        for own_half in 0..2usize {
            let mut total = totals[own_half];
            total += plane_shuffle_xor(total, 1);
            total += plane_shuffle_xor(total, 2);
            if own_row(own_half) < queries.count() {
                let place = queries.place(own_row(own_half), true);
                log_totals[place] = tops[own_half] * scale + f32::ln(total);
                store::<bf16>(&results, 1.0 / total, output, place * shape.size, own_half, shape.size);
            }
        }
    }
}

/// The rows of a tile that a backward meets at once: as many as leave registers for this many `sums`.
fn step(shape: Shape, sums: usize) -> usize {
    SIDE / sums / shape.size.div_ceil(64)
}

/// Turns the `nth` score into its weight, and that weight's gradient into the score's.
#[cube]
fn weigh(
    weights: &mut Array<f32>,
    dscores: &mut Array<f32>,
    summary: Pair<f32>,
    is_seen: bool,
    #[comptime] nth: usize,
    #[comptime] shape: Shape,
) {
    weights[nth] = select(is_seen, f32::exp(weights[nth] * comptime!(shape.scale()) - summary[0]), 0.0);
    dscores[nth] = weights[nth] * (dscores[nth] - summary[1]);
}

#[cube(launch, fast_math = FastMath::all())]
pub fn back_to_queries(
    qkv: &Array<Piece>,
    dy: &Array<Piece>,
    summaries: &Array<Pair<f32>>,
    table: &Array<u32>,
    dx: &mut Array<Pair<bf16>>,
    tiles: usize,
    #[comptime] shape: Shape,
) {
    if CUBE_POS < tiles * shape.heads {
        let (width, step) = comptime!((shape.qkv_width(), step(shape, 1)));
        let queries = Queries::read(table, tiles - 1 - CUBE_POS / shape.heads, CUBE_POS % shape.heads, shape);
        let mut stages = Stages::new(shape);
        stages.fetch_queries(1, qkv, &queries, false);
        stages.fetch_queries(1, dy, &queries, true);
        stages.fetch_keys(0, qkv, table, &queries, queries.seen().start, width);
        let mut own_summaries = Array::<Pair<f32>>::new(2usize);
        own_summaries[0] = summaries[queries.place(own_row(0usize), true)];
        own_summaries[1] = summaries[queries.place(own_row(1usize), true)];
        stages.wait();
        let (own, dresults, seen) = (stages.own(0usize), stages.own(1usize), seen_by_own(&queries));
        let mut dqueries = zeros(shape.size);
        for first in range_stepped(queries.seen().start, queries.seen().end, SIDE) {
            let keys = next_keys(&mut stages, qkv, table, &queries, first, width);
            for key in range_stepped(0, usize::min(queries.seen().end - first, SIDE), step) {
                let mut weights = stages.score(&own, keys + key, step);
                let mut dscores = stages.score(&dresults, keys + SIDE + key, step);
                #[unroll]
                for nth in 0..comptime!(step / 2) {
                    let own_half = comptime!(half(nth));
                    let is_seen = seen.index(own_half).has(first + key + column(nth));
                    weigh(&mut weights, &mut dscores, own_summaries[own_half], is_seen, nth, shape);
                }
                stages.gather(&dscores, keys + key, &mut dqueries, step);
            }
        }
        #[unroll]
        for own_half in 0..2usize {
            if own_row(own_half) < queries.count() {
                let start = queries.place(own_row(own_half), false) * shape.size;
                store::<bf16>(&dqueries, comptime!(shape.scale()), dx, start, own_half, shape.size);
            }
        }
    }
}

/// Fetches a tile's queries, the gradients of their results, and their summaries.
#[cube]
fn fetch_readers(
    stages: &mut Stages,
    staged: &mut SharedMemory<Pair<f32>>,
    stage: usize,
    qkv: &Array<Piece>,
    dy: &Array<Piece>,
    summaries: &Array<Pair<f32>>,
    queries: &Queries,
) {
    stages.fetch_queries(stage, qkv, queries, false);
    stages.fetch_queries(stage, dy, queries, true);
    let unit = UNIT_POS as usize;
    if unit < SIDE {
        let (from, to) = (queries.place(unit, true), stage * SIDE + unit);
        copy_async(&summaries.slice(from, from + 1), &mut staged.slice_mut(to, to + 1), 2u32);
    }
}

#[cube(launch, fast_math = FastMath::all())]
pub fn back_to_keys(
    qkv: &Array<Piece>,
    dy: &Array<Piece>,
    summaries: &Array<Pair<f32>>,
    table: &Array<u32>,
    readers: &Array<u32>,
    places: &Array<u32>,
    sums: &mut Array<Pair<f32>>,
    shares: usize,
    #[comptime] shape: Shape,
) {
    if CUBE_POS < shares * shape.heads {
        let (share, head) = (Share::read(readers, CUBE_POS / shape.heads), CUBE_POS % shape.heads);
        let (last_row, step) = (places.len() - 1, comptime!(step(shape, 2)));
        let mut stages = Stages::new(shape);
        let mut staged = SharedMemory::<Pair<f32>>::new_aligned(2 * SIDE, 16usize);
        #[unroll]
        for round in 0..stages.rounds() {
            let row = usize::min(share.first_row + stages.fetched_row(round), last_row);
            stages.fetch_key(1, qkv, row, head, round, comptime!(shape.qkv_width()));
        }
        let queries = Queries::read(table, readers[share.start] as usize, head, shape);
        fetch_readers(&mut stages, &mut staged, 0, qkv, dy, summaries, &queries);
        stages.wait();
        let (keys, values) = (stages.own(0usize), stages.own(1usize));
        let mut dkeys = zeros(shape.size);
        let mut dvalues = zeros(shape.size);
        for entry in share.start..share.end {
            let stage = (entry - share.start) % 2;
            let queries = Queries::read(table, readers[entry] as usize, head, shape);
            let mut seeing = Sequence::<Reach>::new();
            #[unroll]
            for own_half in 0..2usize {
                let row = share.first_row + own_row(own_half);
                seeing.push(queries.seeing(table, row, places[usize::min(row, last_row)] as usize));
            }
            stages.wait();
            if entry + 1 < share.end {
                let next = Queries::read(table, readers[entry + 1] as usize, head, shape);
                fetch_readers(&mut stages, &mut staged, 1 - stage, qkv, dy, summaries, &next);
            }
            for query in range_stepped(0, queries.count(), step) {
                let first = stage * 2 * SIDE + query;
                let mut weights = stages.score(&keys, first, step);
                let mut dscores = stages.score(&values, first + SIDE, step);
                #[unroll]
                for nth in 0..comptime!(step / 2) {
                    let is_seen = seeing.index(comptime!(half(nth))).has(query + column(nth));
                    let summary = staged[stage * SIDE + query + column(nth)];
                    weigh(&mut weights, &mut dscores, summary, is_seen, nth, shape);
                }
                stages.gather(&weights, first + SIDE, &mut dvalues, step);
                stages.gather(&dscores, first, &mut dkeys, step);
            }
        }
        #[unroll]
        for own_half in 0..2usize {
            let row = CUBE_POS / shape.heads * SIDE + own_row(own_half);
            let start = key_start(row, head, comptime!(2 * shape.key_width()), shape);
            store::<f32>(&dkeys, comptime!(shape.scale()), sums, start, own_half, shape.size);
            store::<f32>(&dvalues, 1.0, sums, start + comptime!(shape.key_width()), own_half, shape.size);
        }
    }
}
