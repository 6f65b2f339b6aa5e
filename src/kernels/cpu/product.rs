//! Matrix products on all cores, blocked for the caches.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::isa::vectorised;
use super::math::Operand;
use super::pack::{Left, Line, PANEL, Panels, Right};
use super::tile::{Sums, TILE_ROWS, multiply};
use super::view::{Dense, Output};

fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |v| v.parse().unwrap())
}
/// A block's packed operand and its sums share a core's L2 cache.
static BLOCK_ROWS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| knob("MC", 516));
static BLOCK_PANELS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| knob("NC", 3));
static BLOCK_STEPS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| knob("KC", 512));

/// A sum of products. A LoRA update is one more term of its weight's product, summed in the same
/// pass over the output.
pub type Terms<'a, E> = Vec<(Left<'a, E>, Right<'a>)>;

/// The part of the output that one thread computes at a time.
struct Block<'a, E> {
    terms: &'a Terms<'a, E>,
    rows: Range<usize>,
    /// Within its part of the output, which starts at column `offset`.
    columns: Range<usize>,
    offset: usize,
}

/// Computes `parts`, which stand side by side in the result.
///
/// `finish` may change the f32 sums at a row and a column before they are stored. It should be
/// `#[inline(always)]`. The rows that `live` marks false must be zero in every left operand.
pub fn product<E: Operand, O: Operand>(
    parts: &[Terms<E>],
    live: Option<&[bool]>,
    finish: impl Fn(usize, usize, &mut [f32]) + Sync,
) -> Dense {
    let (rows, columns) = (parts[0][0].0.rows, parts.iter().map(|terms| terms[0].1.columns()).sum());
    let output = Output::<O>::new(rows, columns);
    blocks(parts, rows, columns).into_par_iter().with_max_len(1).for_each(|block| {
        let (column, width) = (block.offset + block.columns.start, block.columns.len());
        block.compute(live, |rows, sums, stride| {
            vectorised! {
                for (row, sums) in rows.zip(sums.chunks_mut(stride)) {
                    finish(row, column, &mut sums[..width]);
                    // SAFETY: blocks do not overlap.
                    super::math::convert(&sums[..width], unsafe { output.piece(row, column, width) });
                }
            }
        });
    });
    // SAFETY: the blocks cover the output.
    unsafe { output.finish() }
}

pub fn unchanged(_row: usize, _column: usize, _sums: &mut [f32]) {}

/// `range` in consecutive pieces of `size`, the last perhaps shorter.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Blocks come row range by row range, so a thread tends to keep its tokens from kernel to kernel.
fn blocks<'a, E: Operand>(parts: &'a [Terms<'a, E>], rows: usize, columns: usize) -> Vec<Block<'a, E>> {
    // Each range of rows packs the right operand again, which a short one cannot pay for.
    const ROWS_WORTH_PACKING: usize = 192;
    let threads = rayon::current_num_threads();
    let panels = columns.div_ceil(PANEL);
    let ranges = rows.div_ceil(*BLOCK_ROWS).next_multiple_of(threads).min(rows.div_ceil(ROWS_WORTH_PACKING));
    let ranges = if panels < threads { ranges.max(threads / panels) } else { ranges };
    let height = rows.div_ceil(ranges).next_multiple_of(TILE_ROWS);
    let even = ranges.is_multiple_of(threads);
    let width =
        if even { *BLOCK_PANELS } else { (panels * ranges / (4 * threads)).clamp(1, *BLOCK_PANELS) } * PANEL;
    let mut blocks = Vec::new();
    for rows in pieces(0..rows, height) {
        let mut offset = 0;
        for terms in parts {
            let part = terms[0].1.columns();
            blocks.extend(pieces(0..part, width).map(|columns| Block {
                terms,
                rows: rows.clone(),
                columns,
                offset,
            }));
            offset += part;
        }
    }
    blocks
}

thread_local! {
    static SCRATCH: RefCell<(Panels, Vec<Line>)> = RefCell::default();
}

impl<E: Operand> Block<'_, E> {
    /// Hands each tile of rows to `done` while its sums are still in the nearest cache.
    fn compute(&self, live: Option<&[bool]>, done: impl Fn(Range<usize>, &mut [f32], usize)) {
        let passes: Vec<_> = (self.terms.iter())
            .flat_map(|&(left, right)| {
                let size =
                    left.depth.div_ceil(left.depth.div_ceil(*BLOCK_STEPS * E::PER_WORD)).next_multiple_of(32);
                pieces(0..left.depth, size).map(move |depth| (left, right, depth))
            })
            .collect();
        let stride = self.columns.len().next_multiple_of(PANEL);
        SCRATCH.with_borrow_mut(|(panels, sums)| {
            let sums = Line::room::<f32>(sums, self.rows.len().next_multiple_of(TILE_ROWS) * stride);
            for (pass, (left, right, depth)) in passes.iter().enumerate() {
                panels.pack::<E>(right.part(depth.clone(), self.columns.clone()));
                for (rows, values) in
                    pieces(self.rows.clone(), TILE_ROWS).zip(sums.chunks_mut(TILE_ROWS * stride))
                {
                    if live.is_none_or(|live| live[rows.clone()].contains(&true)) {
                        let sums = Sums { values, stride, add: pass > 0 };
                        multiply(left.part(rows.clone(), depth.clone()), panels, stride, sums);
                    } else if pass == 0 {
                        values.fill(0.0);
                    }
                    if pass + 1 == passes.len() {
                        done(rows, values, stride);
                    }
                }
            }
        });
    }
}
