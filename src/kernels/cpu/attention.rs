//! Attention over a packed batch. Scores exist for one block of queries at a time.
//!
//! The query heads that share a key-value head are stacked into one matrix, token by token, so
//! their keys and values are packed once.

use std::cell::RefCell;
use std::ops::Range;

use itertools::izip;
use rayon::prelude::*;

use super::Matrix;
use super::isa::vectorised;
use super::line::{Line, PANEL};
use super::math::{LANES, Operand, convert, dot, exponentiate};
use super::output::{Output, by_rows};
use super::pack::{Left, Panels, Right};
use super::product::pieces;
use super::tile::{Sums, multiply};
use super::view::{Dense, View};
use crate::kernels::{Heads, Span};

/// Long spans are cut into tasks of this many tokens, so that all cores have work.
const TASK_TOKENS: usize = 256;
/// About this many stacked queries make a block.
const BLOCK_QUERIES: usize = 96;

/// Part of a span, for one key-value head.
struct Task<'a> {
    heads: Heads,
    head: usize,
    rows: Range<usize>,
    /// The row of the output that `rows` start at.
    output_row: usize,
    keys: &'a [u32],
}

/// Tokens of a task, counted from its first, with the most keys that any of them sees.
struct Block {
    tokens: Range<usize>,
    keys: usize,
    /// The row length of the block's scores.
    stride: usize,
}

fn tasks(heads: Heads, spans: &[Span]) -> Vec<Task<'_>> {
    let (mut tasks, mut output_row) = (Vec::new(), 0);
    for span in spans {
        for rows in pieces(span.rows.clone(), TASK_TOKENS) {
            let keys = &span.keys[..span.visible(rows.end - 1 - span.rows.start)];
            tasks.extend((0..heads.key_value).map(|head| Task {
                heads,
                head,
                rows: rows.clone(),
                output_row,
                keys,
            }));
            output_row += rows.len();
        }
    }
    tasks
}

impl<'a> Task<'a> {
    fn group(&self) -> usize {
        self.heads.query / self.heads.key_value
    }

    fn scale(&self) -> f32 {
        1.0 / (self.heads.size as f32).sqrt()
    }

    fn query_columns(&self) -> Range<usize> {
        let width = self.group() * self.heads.size;
        self.head * width..(self.head + 1) * width
    }

    fn keys_and_values(&self, memory: View<'a>) -> [View<'a>; 2] {
        [2, 1].map(|from_end| {
            let start = memory.columns - from_end * self.heads.key_width() + self.head * self.heads.size;
            memory.columns(start..start + self.heads.size).pick(self.keys)
        })
    }

    fn blocks(&self) -> impl Iterator<Item = Block> {
        pieces(0..self.rows.len(), BLOCK_QUERIES.div_ceil(self.group())).map(|tokens| {
            let keys = self.keys.len() - self.rows.len() + tokens.end;
            Block { tokens, keys, stride: keys.next_multiple_of(PANEL) }
        })
    }

    /// How many keys a block's `query`-th stacked query sees.
    #[inline(always)]
    fn visible(&self, block: &Block, query: usize) -> usize {
        block.keys - block.tokens.len() + query / self.group() + 1
    }

    /// A query's scores, with no weight for the keys beyond its window.
    #[inline(always)]
    fn masked<'b>(&self, scores: &'b mut [f32], visible: usize) -> &'b mut [f32] {
        scores[..visible.saturating_sub(self.heads.window)].fill(f32::NEG_INFINITY);
        padded(scores, visible, f32::NEG_INFINITY)
    }

    /// A block's queries, or their gradients, from `x`, where the task's tokens start at row `first`.
    fn stack<'b, E: Operand>(
        &self,
        block: &Block,
        x: View,
        first: usize,
        buffer: &'b mut Vec<Line>,
    ) -> View<'b> {
        let x = x.columns(self.query_columns());
        let stacked = Line::room::<E>(buffer, block.tokens.len() * x.columns);
        for (token, target) in block.tokens.clone().zip(stacked.chunks_exact_mut(x.columns)) {
            x.read_row(first + token, target);
        }
        View::new(stacked, self.heads.size)
    }

    /// Writes a block's stacked results to their tokens' rows, which start at row `first`.
    ///
    /// # Safety
    /// Nothing else may use those rows of this task's query columns.
    unsafe fn unstack<E: Operand>(&self, block: &Block, stacked: &[f32], output: &Output<E>, first: usize) {
        let (size, group, start) = (self.heads.size, self.group(), self.query_columns().start);
        vectorised! {
            for (query, result) in stacked.chunks_exact(size.next_multiple_of(PANEL)).enumerate() {
                let row = first + block.tokens.start + query / group;
                convert(&result[..size], unsafe { output.piece(row, start + query % group * size, size) });
            }
        }
    }
}

/// `left` times the first `columns` of `right`, in rows padded to whole panels.
fn times<'a, E: Operand>(
    left: View,
    right: &Panels,
    columns: usize,
    buffer: &'a mut Vec<Line>,
) -> &'a mut [f32] {
    let stride = columns.next_multiple_of(PANEL);
    let values = Line::room(buffer, left.rows * stride);
    multiply(Left::<E>::new(left), right, columns, Sums { values, stride, add: false });
    values
}

/// The first `visible` values of a row, and `filler` up to a whole vector, so that no loop over
/// them ends in single steps.
#[inline(always)]
fn padded(row: &mut [f32], visible: usize, filler: f32) -> &mut [f32] {
    let row = &mut row[..visible.next_multiple_of(LANES)];
    let last = row.last_chunk_mut::<LANES>().expect("a query sees itself");
    let kept = ((visible - 1) % LANES) as u32;
    for (lane, value) in last.iter_mut().enumerate() {
        *value = if lane as u32 <= kept { *value } else { filler };
    }
    row
}

/// Stores `scale` times the `visible` values, and zeros after them.
#[inline(always)]
fn store_masked<E: Operand>(values: &[f32], visible: usize, scale: f32, target: &mut [E]) {
    target.iter_mut().zip(values).for_each(|(target, value)| *target = E::narrow(value * scale));
    target[visible..].fill(E::default());
}

thread_local! {
    static SCRATCH: RefCell<([Panels; 4], [Vec<Line>; 8])> = RefCell::default();
}

pub fn forward<E: Operand>(qkv: Matrix, memory: Matrix, heads: Heads, spans: &[Span]) -> Matrix {
    let (qkv, memory) = (Dense::new(qkv), Dense::new(memory));
    let output = Output::<E>::new(spans.iter().map(|span| span.rows.len()).sum(), heads.query_width());
    tasks(heads, spans).into_par_iter().with_max_len(1).for_each(|task| {
        SCRATCH.with_borrow_mut(|([keys_across, values_down, ..], [queries, scores, weights, results, ..])| {
            let [keys, values] = task.keys_and_values(memory.view());
            keys.prefetch(0..keys.rows);
            keys_across.pack::<E>(Right::Transposed(keys));
            values_down.pack::<E>(Right::Plain(values));
            for block in task.blocks() {
                let queries = task.stack::<E>(&block, qkv.view(), task.rows.start, queries);
                let scores = times::<E>(queries, keys_across, block.keys, scores);
                let weights = Line::room::<E>(weights, scores.len());
                vectorised! {
                    for (query, scores, weights) in izip!(0.., scores.chunks_mut(block.stride), weights.chunks_mut(block.stride)) {
                        let visible = task.visible(&block, query);
                        let scores = task.masked(scores, visible);
                        let (total, _) = exponentiate(scores, task.scale());
                        store_masked(scores, visible, 1.0 / total, weights);
                    }
                }
                let weights = View::new(weights, block.stride).columns(0..block.keys);
                let results = times::<E>(weights, values_down, heads.size, results);
                // SAFETY: each task has its own rows and columns.
                unsafe { task.unstack(&block, results, &output, task.output_row) };
            }
        });
    });
    output.finish().into_matrix()
}

pub fn backward<E: Operand>(qkv: Matrix, heads: Heads, spans: &[Span], dy: Matrix) -> Matrix {
    let (qkv, dy) = (Dense::new(qkv), Dense::new(dy));
    let (qkv, dy) = (qkv.view(), dy.view());
    let (tasks, dq) = (tasks(heads, spans), Output::<E>::new(dy.rows, heads.query_width()));
    let shares: Vec<_> =
        tasks.par_iter().with_max_len(1).map(|task| task_backward(task, qkv, dy, &dq)).collect();
    let dq = dq.finish();

    // A shared prefix collects from many tasks, always in the same order.
    let mut dq_row = vec![None; qkv.rows];
    let mut sources = vec![Vec::new(); qkv.rows];
    for (index, task) in tasks.iter().enumerate().step_by(heads.key_value) {
        task.rows.clone().zip(task.output_row..).for_each(|(row, source)| dq_row[row] = Some(source));
        task.keys.iter().enumerate().for_each(|(key, &row)| sources[row as usize].push((index, key)));
    }
    let stride = heads.size.next_multiple_of(PANEL);
    by_rows::<E>(qkv.rows, qkv.columns, |row, dx| vectorised! {
        let (dqueries, dmemory) = dx.split_at_mut(heads.query_width());
        match dq_row[row] {
            Some(source) => dq.view().read_row(source, dqueries),
            None => dqueries.fill(E::default()),
        }
        let mut sums = vec![0.0; dmemory.len()];
        for &(first_task, key) in &sources[row] {
            for (slot, sums) in sums.chunks_exact_mut(heads.size).enumerate() {
                let share = &shares[first_task + slot % heads.key_value][slot / heads.key_value][key * stride..];
                sums.iter_mut().zip(share).for_each(|(sum, share)| *sum += share);
            }
        }
        convert(&sums, dmemory);
    })
    .into_matrix()
}

/// Writes the gradient of a task's queries, and gives its share of those of its keys and values.
fn task_backward<E: Operand>(task: &Task, qkv: View, dy: View, dq: &Output<E>) -> [Vec<f32>; 2] {
    let (size, stride) = (task.heads.size, task.heads.size.next_multiple_of(PANEL));
    let mut shares = [(); 2].map(|()| vec![0.0; task.keys.len() * stride]);
    SCRATCH.with_borrow_mut(|([keys_across, values_across, keys_down, stacked_down], buffers)| {
        let [queries, dresults, scores, dweights, weights, dscores, dqueries, transposed] = buffers;
        let [keys, values] = task.keys_and_values(qkv);
        keys_across.pack::<E>(Right::Transposed(keys));
        values_across.pack::<E>(Right::Transposed(values));
        keys_down.pack::<E>(Right::Plain(keys));
        for block in task.blocks() {
            let queries = task.stack::<E>(&block, qkv, task.rows.start, queries);
            let dresults = task.stack::<E>(&block, dy, task.output_row, dresults);
            let scores = times::<E>(queries, keys_across, block.keys, scores);
            let dweights = times::<E>(dresults, values_across, block.keys, dweights);
            let (weights, dscores) = (Line::room::<E>(weights, scores.len()), Line::room::<E>(dscores, scores.len()));
            vectorised! {
                for query in 0..queries.rows {
                    let (start, visible) = (query * block.stride, task.visible(&block, query));
                    let scores = task.masked(&mut scores[start..], visible);
                    let dweights = padded(&mut dweights[start..], visible, 0.0);
                    let (total, _) = exponentiate(scores, task.scale());
                    let mean = dot(scores, dweights) / total;
                    dweights.iter_mut().zip(&*scores).for_each(|(dweight, score)| *dweight = (*dweight - mean) * score);
                    store_masked(scores, visible, 1.0 / total, &mut weights[start..][..block.stride]);
                    store_masked(dweights, visible, task.scale() / total, &mut dscores[start..][..block.stride]);
                }
            }
            let [weights, dscores] = [weights, dscores].map(|values| View::new(values, block.stride).columns(0..block.keys));
            // SAFETY: each task has its own rows and columns.
            unsafe { task.unstack(&block, times::<E>(dscores, keys_down, size, dqueries), dq, task.output_row) };
            for (values, (left, right)) in shares.iter_mut().zip([(dscores, queries), (weights, dresults)]) {
                stacked_down.pack::<E>(Right::Plain(right));
                multiply(Left::<E>::transposed(left, transposed), stacked_down, size, Sums { values, stride, add: true });
            }
        }
    });
    shares
}
