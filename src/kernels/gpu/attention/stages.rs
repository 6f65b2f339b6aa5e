//! Tiles on their way from memory to NVIDIA's tensor cores.
//!
//! Each plane of 32 units has 16 rows of a product in its registers. Of every 8 columns, a unit holds
//! two neighbours in each of two rows; [`own_row`], [`half`] and [`column`] say which.

use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::prelude::barrier::{Barrier, copy_async};
use cubecl::prelude::*;
use half::bf16;

use super::plan::{Queries, Shape, key_start};
use crate::kernels::gpu::launch::UNITS;

/// The rows of a tile: 16 for each plane.
pub const SIDE: usize = UNITS / 2;

/// What a unit fetches at once.
pub type Piece = Vector<bf16, Const<8>>;
pub type Pair<E> = Vector<E, Const<2>>;

/// The first of this plane's rows.
#[cube]
pub fn plane_row() -> usize {
    UNIT_POS as usize / 32 * 16
}

/// This unit's row in the upper or lower half of its plane's.
#[cube]
pub fn own_row(#[comptime] half: usize) -> usize {
    plane_row() + UNIT_POS as usize % 32 / 4 + 8 * half
}

/// The half that a unit's `nth` value is in.
pub fn half(nth: usize) -> usize {
    nth / 2 % 2
}

#[cube]
pub fn column(#[comptime] nth: usize) -> usize {
    UNIT_POS as usize % 4 * 2 + comptime!(nth / 4 * 8 + nth % 2)
}

#[cube]
pub fn filled(#[comptime] length: usize, value: f32) -> Array<f32> {
    let mut values = Array::<f32>::new(length);
    #[unroll]
    for nth in 0..length {
        values[nth] = value;
    }
    values
}

/// A unit's part of this many columns.
#[cube]
pub fn zeros(#[comptime] columns: usize) -> Array<f32> {
    filled(comptime!(columns / 2), 0.0)
}

/// A unit's values `nth` and the next.
#[cube]
fn pair<E: Float>(values: &Array<f32>, #[comptime] nth: usize, factor: f32) -> Pair<E> {
    let mut pair = Pair::<E>::empty();
    pair[0] = E::cast_from(values[nth] * factor);
    pair[1] = E::cast_from(values[comptime!(nth + 1)] * factor);
    pair
}

/// Writes a unit's part of one of its rows of a head, which starts at `start`.
#[cube]
pub fn store<E: Float>(
    values: &Array<f32>,
    factor: f32,
    target: &mut Array<Pair<E>>,
    start: usize,
    #[comptime] half: usize,
    #[comptime] size: usize,
) {
    #[unroll]
    for eighth in 0..comptime!(size / 8) {
        let nth = comptime!(4 * eighth + 2 * half);
        target[start / 2 + UNIT_POS as usize % 4 + 4 * eighth] = pair::<E>(values, nth, factor);
    }
}

/// Adds the product of two blocks of 16 × 16 to the `block`-th of `sums`. `quarters` lists the two of
/// the `right` one's that make its first 8 columns, then the other two.
#[cube]
fn multiply(
    left: &Array<Pair<bf16>>,
    right: &Array<Pair<bf16>>,
    sums: &mut Array<f32>,
    #[comptime] block: usize,
    #[comptime] quarters: [usize; 4],
) {
    let cores = MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    #[unroll]
    for side in 0..2usize {
        let first = comptime!(8 * block + 4 * side);
        let mut operand = Array::<Pair<bf16>>::new(2usize);
        let mut sum = Array::<Pair<f32>>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            operand[half] = right[comptime!(quarters[2 * side + half])];
            sum[half] = pair::<f32>(sums, comptime!(first + 2 * half), 1.0);
        }
        let sum = cores.execute(left, &operand, &sum);
        #[unroll]
        for nth in 0..4usize {
            sums[comptime!(first + nth)] = sum[comptime!(nth / 2)][comptime!(nth % 2)];
        }
    }
}

/// Two stages of two tiles each in shared memory: one stage is multiplied while the other arrives.
/// A stage holds keys and their values, or queries and the gradients of their results.
#[derive(CubeType)]
pub struct Stages {
    pieces: SharedMemory<Piece>,
    barrier: Shared<Barrier>,
    #[cube(comptime)]
    shape: Shape,
}

/// A row's pieces and one more, so that a column does not lie in one bank of the memory.
fn stride(shape: Shape) -> usize {
    shape.size / 8 + 1
}

#[cube]
impl Stages {
    pub fn new(#[comptime] shape: Shape) -> Stages {
        let pieces = SharedMemory::<Piece>::new_aligned(comptime!(4 * SIDE * stride(shape)), 128usize);
        Stages { pieces, barrier: Barrier::shared(UNITS as u32, UNIT_POS == 0), shape }
    }

    /// Until all that the cube has fetched is there, and all its units have come here.
    pub fn wait(&self) {
        self.barrier.commit_copy_async();
        self.barrier.arrive_and_wait();
    }

    /// Eight units fetch a row together, and this many rows each.
    pub fn rounds(&self) -> comptime_type!(usize) {
        comptime!(SIDE * 8 / UNITS)
    }

    pub fn fetched_row(&self, #[comptime] round: usize) -> usize {
        UNIT_POS as usize / 8 + comptime!(round * UNITS / 8)
    }

    fn fetch(&mut self, tile: usize, source: &Array<Piece>, start: usize, #[comptime] round: usize) {
        let (pieces, stride) = comptime!((self.shape.size / 8, stride(self.shape)));
        let row = tile * SIDE + self.fetched_row(round);
        #[unroll]
        for eighth in 0..comptime!(pieces.div_ceil(8)) {
            let piece = UNIT_POS as usize % 8 + 8 * eighth;
            if piece < pieces {
                let (from, to) = (start / 8 + piece, row * stride + piece);
                copy_async(&source.slice(from, from + 1), &mut self.pieces.slice_mut(to, to + 1), 8u32);
            }
        }
    }

    /// Fetches queries into a stage's first tile, or with `in_output` their gradients into its second.
    pub fn fetch_queries(
        &mut self,
        stage: usize,
        source: &Array<Piece>,
        queries: &Queries,
        #[comptime] in_output: bool,
    ) {
        #[unroll]
        for round in 0..self.rounds() {
            let start = queries.place(self.fetched_row(round), in_output) * comptime!(self.shape.size);
            self.fetch(2 * stage + comptime!(usize::from(in_output)), source, start, round);
        }
    }

    /// Fetches this unit's part of the key and value in a row of `source`.
    pub fn fetch_key(
        &mut self,
        stage: usize,
        source: &Array<Piece>,
        row: usize,
        head: usize,
        #[comptime] round: usize,
        #[comptime] width: usize,
    ) {
        let start = key_start(row, head, width, self.shape);
        self.fetch(2 * stage, source, start, round);
        self.fetch(2 * stage + 1, source, start + comptime!(self.shape.key_width()), round);
    }

    /// Fetches the keys that `queries` see, from the `first` on.
    pub fn fetch_keys(
        &mut self,
        stage: usize,
        source: &Array<Piece>,
        table: &Array<u32>,
        queries: &Queries,
        first: usize,
        #[comptime] width: usize,
    ) {
        let mut rows = Array::<usize>::new(self.rounds());
        #[unroll]
        for round in 0..self.rounds() {
            rows[round] = queries.key_row(table, first + self.fetched_row(round));
        }
        #[unroll]
        for round in 0..self.rounds() {
            self.fetch_key(stage, source, rows[round], queries.head, round, width);
        }
    }

    /// The quarters of the `block`-th 16 columns of 16 rows, which are counted through all the tiles.
    fn block(&self, row: usize, #[comptime] block: usize, #[comptime] transpose: bool) -> Array<Pair<bf16>> {
        let lane = UNIT_POS as usize % 32;
        let at = (row + lane % 16) * comptime!(stride(self.shape)) + lane / 16 + 2 * block;
        let cores = MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
        cores.load_matrix::<Piece, Const<2>>(
            &self.pieces.slice(at, at + 1),
            MatrixIdent::A,
            4usize,
            transpose,
        )
    }

    /// This plane's rows of one of the second stage's tiles.
    pub fn own(&self, #[comptime] tile: usize) -> Sequence<Array<Pair<bf16>>> {
        let mut blocks = Sequence::new();
        #[unroll]
        for block in 0..comptime!(self.shape.size / 16) {
            blocks.push(self.block(comptime!((2 + tile) * SIDE) + plane_row(), block, false));
        }
        blocks
    }

    /// `own · rowsᵀ`, of `count` rows from the `first` on.
    pub fn score(
        &self,
        own: &Sequence<Array<Pair<bf16>>>,
        first: usize,
        #[comptime] count: usize,
    ) -> Array<f32> {
        let mut scores = zeros(count);
        #[unroll]
        for step in 0..comptime!(self.shape.size / 16) {
            #[unroll]
            for block in 0..comptime!(count / 16) {
                multiply(
                    own.index(step),
                    &self.block(first + 16 * block, step, false),
                    &mut scores,
                    block,
                    comptime!([0, 2, 1, 3]),
                );
            }
        }
        scores
    }

    /// `sums += weights · rows`, of `count` rows from the `first` on.
    pub fn gather(
        &self,
        weights: &Array<f32>,
        first: usize,
        sums: &mut Array<f32>,
        #[comptime] count: usize,
    ) {
        #[unroll]
        for step in 0..comptime!(count / 16) {
            let mut left = Array::<Pair<bf16>>::new(4usize);
            #[unroll]
            for quarter in 0..4usize {
                left[quarter] = pair::<bf16>(weights, comptime!(8 * step + 2 * quarter), 1.0);
            }
            #[unroll]
            for block in 0..comptime!(self.shape.size / 16) {
                multiply(
                    &left,
                    &self.block(first + 16 * step, block, true),
                    sums,
                    block,
                    comptime!([0, 1, 2, 3]),
                );
            }
        }
    }
}
