//! Matrix products on all cores, blocked for the caches.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

use super::isa::vectorised;
use super::line::{Line, PANEL};
use super::math::Operand;
use super::output::Output;
use super::pack::{Left, Panels, Right};
use super::tile::{Sums, TILE_ROWS, multiply};
use super::view::Dense;

// A block's packed operand and its sums share a core's L2 cache.
const BLOCK_ROWS: usize = 1056;
const BLOCK_PANELS: usize = 2;
const PASS_STEPS: usize = 576;

/// The left operand of a product, which also decides how the right one is packed.
pub trait Factor: Copy + Sync {
    /// How much of the depth one step of the product takes.
    const PER_WORD: usize;
    /// A part's depth starts at a multiple of this.
    const GRAIN: usize;

    /// `[rows, depth]`
    fn shape(&self) -> [usize; 2];
    fn part(self, rows: Range<usize>, depth: Range<usize>) -> Self;
    fn pack(right: Right, panels: &mut Panels);
    /// Of at most a tile of rows, into sums that have room for a whole one.
    fn multiply(self, right: &Panels, columns: usize, sums: Sums);
}

impl<E: Operand> Factor for Left<'_, E> {
    const PER_WORD: usize = E::PER_WORD;
    const GRAIN: usize = 64;

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.depth]
    }

    fn part(self, rows: Range<usize>, depth: Range<usize>) -> Self {
        Left::part(self, rows, depth)
    }

    fn pack(right: Right, panels: &mut Panels) {
        panels.pack::<E>(right);
    }

    fn multiply(self, right: &Panels, columns: usize, sums: Sums) {
        multiply(self, right, columns, sums);
    }
}

/// Some columns of a matrix, in the form that a kind of product takes its left operand in.
pub trait Prepared: Sized {
    fn new(matrix: &Dense, columns: Range<usize>) -> Self;
    fn factor(&self) -> impl Factor;

    fn whole(matrix: &Dense) -> Self {
        Self::new(matrix, 0..matrix.view().columns)
    }
}

/// For products in the type that the matrix has.
pub struct InPlace<E>(Dense, Range<usize>, PhantomData<E>);

impl<E: Operand> Prepared for InPlace<E> {
    fn new(matrix: &Dense, columns: Range<usize>) -> Self {
        Self(matrix.clone(), columns, PhantomData)
    }

    fn factor(&self) -> impl Factor {
        Left::<E>::new(self.0.view().columns(self.1.clone()))
    }
}

/// A sum of products. A LoRA update is one more term of its weight's product, summed in the same
/// pass over the output.
pub type Terms<'a, L> = Vec<(L, Right<'a>)>;

/// The part of the output that one thread computes at a time.
struct Block<'a, L> {
    passes: &'a [Terms<'a, L>],
    rows: Range<usize>,
    /// Within its part of the output, which starts at column `offset`.
    columns: Range<usize>,
    offset: usize,
}

/// Computes `parts`, which stand side by side in the result.
///
/// `finish` may change the f32 sums at a row and a column before they are stored. It should be
/// `#[inline(always)]`. The rows that `live` marks false must be zero in every left operand.
pub fn product<L: Factor, O: Operand>(
    parts: &[Terms<L>],
    live: Option<&[bool]>,
    finish: impl Fn(usize, usize, &mut [f32]) + Sync,
) -> Dense {
    let (rows, columns) = (parts[0][0].0.shape()[0], parts.iter().map(|terms| terms[0].1.columns()).sum());
    let output = Output::<O>::new(rows, columns);
    let parts: Vec<_> = parts.iter().map(passes).collect();
    blocks(&parts, rows, columns).par_iter().with_max_len(1).for_each(|block| {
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
    output.finish()
}

pub fn unchanged(_row: usize, _column: usize, _sums: &mut [f32]) {}

/// `range` in consecutive pieces of `size`, the last perhaps shorter.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Threads share a product by columns where there are enough, since each range of rows packs the
/// right operand again.
fn blocks<'a, L: Factor>(parts: &'a [Vec<Terms<'a, L>>], rows: usize, columns: usize) -> Vec<Block<'a, L>> {
    const ROWS_WORTH_PACKING: usize = 192;
    let (threads, panels) = (rayon::current_num_threads(), columns.div_ceil(PANEL));
    let for_balance = (8 * threads).div_ceil(panels).min(threads).min(rows.div_ceil(ROWS_WORTH_PACKING));
    let ranges = rows.div_ceil(BLOCK_ROWS).max(for_balance).max(threads / panels);
    let height = rows.div_ceil(ranges).next_multiple_of(TILE_ROWS);
    let width = (panels * ranges / (4 * threads)).clamp(1, BLOCK_PANELS) * PANEL;
    let mut blocks = Vec::new();
    for rows in pieces(0..rows, height) {
        let mut offset = 0;
        for passes in parts {
            let part = passes[0][0].1.columns();
            blocks.extend(pieces(0..part, width).map(|columns| Block {
                passes,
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
    static SCRATCH: RefCell<(Vec<Panels>, Vec<Line>)> = RefCell::default();
}

/// Cuts a sum of products by depth into passes whose packed operands fit the cache together.
fn passes<'a, L: Factor>(terms: &Terms<'a, L>) -> Vec<Terms<'a, L>> {
    let total: usize = terms.iter().map(|(left, _)| left.shape()[1]).sum();
    let size = total.div_ceil(total.div_ceil(PASS_STEPS * L::PER_WORD));
    let (mut passes, mut room) = (Vec::<Terms<L>>::new(), 0);
    for (left, right) in terms {
        let ([rows, end], mut start) = (left.shape(), 0);
        while start < end {
            if room == 0 {
                passes.push(Vec::new());
                room = size;
            }
            let depth = start..end.min(start + room.next_multiple_of(L::GRAIN));
            (start, room) = (depth.end, room.saturating_sub(depth.len()));
            let pass = passes.last_mut().expect("just pushed");
            pass.push((left.part(0..rows, depth.clone()), right.part(depth, 0..right.columns())));
        }
    }
    passes
}

impl<L: Factor> Block<'_, L> {
    /// Hands each tile of rows to `done` while its sums are still in the nearest cache.
    fn compute(&self, live: Option<&[bool]>, done: impl Fn(Range<usize>, &mut [f32], usize)) {
        let stride = self.columns.len().next_multiple_of(PANEL);
        let tiles = self.rows.len().div_ceil(TILE_ROWS);
        // Sums are kept only from pass to pass.
        let kept = if self.passes.len() > 1 { tiles } else { 1 };
        SCRATCH.with_borrow_mut(|(panels, sums)| {
            let sums = Line::room::<f32>(sums, kept * TILE_ROWS * stride);
            for (pass, terms) in self.passes.iter().enumerate() {
                panels.resize_with(panels.len().max(terms.len()), Panels::default);
                for (panels, (_, right)) in panels.iter_mut().zip(terms) {
                    L::pack(right.part(0..right.depth(), self.columns.clone()), panels);
                }
                for (tile, rows) in pieces(self.rows.clone(), TILE_ROWS).enumerate() {
                    let values = &mut sums[tile % kept * TILE_ROWS * stride..][..TILE_ROWS * stride];
                    if live.is_none_or(|live| live[rows.clone()].contains(&true)) {
                        for (term, ((left, _), panels)) in terms.iter().zip(&*panels).enumerate() {
                            let sums = Sums { values, stride, add: pass + term > 0 };
                            left.part(rows.clone(), 0..left.shape()[1]).multiply(panels, stride, sums);
                        }
                    } else {
                        values.fill(0.0);
                    }
                    if pass + 1 == self.passes.len() {
                        done(rows, values, stride);
                    }
                }
            }
        });
    }
}
