//! Laying out the operands of a product the way [`tile`](super::tile) reads them.
//!
//! Weights are packed piece by piece as they are used, straight from the mapped checkpoint. That
//! costs a few percent of a training product, and saves holding two more copies of the model.

use std::marker::PhantomData;
use std::ops::Range;

use super::isa::vectorised;
use super::line::{Line, PANEL};
use super::math::Operand;
use super::transpose::{GROUP, transpose};
use super::view::View;

/// The CPU does not foresee short rows that lie far apart, so they are fetched this early.
const STEPS_AHEAD: usize = 12;

/// The right operand of a product, as it lies in memory.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    /// `[depth, columns]`
    Plain(View<'a>),
    /// `[columns, depth]`, as a weight is in the forward pass.
    Transposed(View<'a>),
}

impl Right<'_> {
    pub fn depth(&self) -> usize {
        match self {
            Self::Plain(view) => view.rows,
            Self::Transposed(view) => view.columns,
        }
    }

    pub fn columns(&self) -> usize {
        match self {
            Self::Plain(view) => view.columns,
            Self::Transposed(view) => view.rows,
        }
    }

    pub fn part(self, depth: Range<usize>, columns: Range<usize>) -> Self {
        match self {
            Self::Plain(view) => Self::Plain(view.rows(depth).columns(columns)),
            Self::Transposed(view) => Self::Transposed(view.rows(columns).columns(depth)),
        }
    }
}

/// A right operand as panels of [`PANEL`] columns. Lanes past its last column hold no meaning.
#[derive(Default)]
pub struct Panels {
    lines: Vec<Line>,
    steps: usize,
    converted: Vec<Line>,
}

impl Panels {
    /// Room for panels of `steps` lines each, and a buffer to convert in.
    pub fn room(&mut self, steps: usize, columns: usize) -> (&mut [Line], &mut Vec<Line>) {
        self.steps = steps;
        (Line::room(&mut self.lines, steps * columns.div_ceil(PANEL)), &mut self.converted)
    }

    pub fn pack<E: Operand>(&mut self, right: Right) {
        self.pack_with_spare::<E>(right, 0);
    }

    /// Leaves `spare` lines at the end of each panel.
    pub fn pack_with_spare<E: Operand>(&mut self, right: Right, spare: usize) {
        let steps = right.depth().div_ceil(E::PER_WORD);
        let (lines, buffer) = self.room(steps + spare, right.columns());
        match right {
            Right::Plain(view) => {
                let view = converted::<E>(view, buffer);
                vectorised! {
                    for step in 0..steps {
                        view.prefetch((step + STEPS_AHEAD) * E::PER_WORD..(step + STEPS_AHEAD + 1) * E::PER_WORD);
                        for (panel, first) in (0..view.columns).step_by(PANEL).enumerate() {
                            interleave::<E>(view, step, first, &mut lines[panel * (steps + spare) + step].0);
                        }
                    }
                }
            }
            Right::Transposed(view) => {
                for first in (0..view.rows).step_by(GROUP) {
                    let group = converted::<E>(view.rows(first..view.rows.min(first + GROUP)), buffer);
                    let panel = &mut lines[first / PANEL * (steps + spare)..][..steps];
                    transpose(group, panel, first % PANEL);
                }
            }
        }
    }

    pub fn panel(&self, index: usize) -> &[Line] {
        &self.lines[index * self.steps..][..self.steps]
    }

    pub fn panel_mut(&mut self, index: usize) -> &mut [Line] {
        &mut self.lines[index * self.steps..][..self.steps]
    }
}

/// `view` itself if it holds `E`, otherwise a converted copy in `buffer`.
fn converted<'a, E: Operand>(view: View<'a>, buffer: &'a mut Vec<Line>) -> View<'a> {
    if view.dtype == E::dtype() {
        return view;
    }
    let copy = Line::room::<E>(buffer, view.rows * view.columns);
    vectorised! {
        for (row, target) in copy.chunks_exact_mut(view.columns).enumerate() {
            view.read_row(row, target);
        }
    }
    View::new(copy, view.columns)
}

/// Fills `words` with one step of `view`, from column `first` on. A missing last row is zero.
#[inline(always)]
fn interleave<E: Operand>(view: View, step: usize, first: usize, words: &mut [u32]) {
    let row = &view.row::<E>(step * E::PER_WORD)[first..];
    if E::PER_WORD == 1 {
        words.iter_mut().zip(row).for_each(|(word, value)| *word = value.widen().to_bits());
    } else if 2 * step + 1 == view.rows {
        words.iter_mut().zip(row).for_each(|(word, low)| *word = low.widen().to_bits() >> 16);
    } else {
        for (word, (low, high)) in words.iter_mut().zip(row.iter().zip(&view.row::<E>(2 * step + 1)[first..]))
        {
            *word = low.widen().to_bits() >> 16 | high.widen().to_bits();
        }
    }
}

/// The left operand of a product, `[rows, depth]`. It is read in place, a word at a time.
#[derive(Clone, Copy)]
pub struct Left<'a, E> {
    pub bytes: &'a [u8],
    pub row_stride: usize,
    pub step_stride: usize,
    pub rows: usize,
    pub depth: usize,
    operand: PhantomData<E>,
}

impl<'a, E: Operand> Left<'a, E> {
    pub fn new(view: View<'a>) -> Self {
        assert_eq!(view.dtype, E::dtype());
        let (bytes, row_stride) = view.strided();
        Self { bytes, row_stride, step_stride: 4, rows: view.rows, depth: view.columns, operand: PhantomData }
    }

    /// The transpose of `view`, by way of a copy in `buffer`.
    pub fn transposed(view: View, buffer: &'a mut Vec<Line>) -> Self {
        // An odd number of cache lines to a step, or the steps would crowd into a few cache sets.
        let stride = (view.columns.div_ceil(16) | 1) * 16;
        let words = Line::room::<u32>(buffer, view.rows.div_ceil(E::PER_WORD) * stride);
        vectorised! {
            for (step, words) in words.chunks_exact_mut(stride).enumerate() {
                interleave::<E>(view, step, 0, words);
            }
        }
        let (bytes, rows, depth) = (bytemuck::cast_slice(words), view.columns, view.rows);
        Self { bytes, row_stride: 4, step_stride: 4 * stride, rows, depth, operand: PhantomData }
    }

    /// `depth` must start at a whole word.
    #[inline(always)]
    pub fn part(self, rows: Range<usize>, depth: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && depth.end <= self.depth && depth.start.is_multiple_of(E::PER_WORD));
        let start = rows.start * self.row_stride + depth.start / E::PER_WORD * self.step_stride;
        Self { bytes: &self.bytes[start..], rows: rows.len(), depth: depth.len(), ..self }
    }
}
