//! Products in 16-bit integers (AVX2), at up to twice the rate of f32 and about as exact as bf16.
//!
//! Each row of the left operand and each column of the right one is scaled to the same [`LENGTH`].
//! No dot product of two can then overflow, so sums stay whole until their end.

use std::ops::Range;

use half::bf16;
use itertools::izip;
use rayon::prelude::*;

use super::isa::{ISA, vectorised};
use super::line::{Line, PANEL};
use super::math::{dot, nearest};
use super::pack::{Panels, Right};
use super::product::{Factor, Prepared};
use super::tile::{Sums, TILE_ROWS};
use super::view::Dense;

const LENGTH: f32 = 32_760.0;

/// What one unit stands for, given the sum of `count` squares. Those too small for f32 count as its smallest.
#[inline(always)]
fn scale(squares: f32, count: usize) -> f32 {
    (squares + count as f32 * f32::MIN_POSITIVE).sqrt() / LENGTH
}

/// A matrix in 16 bits.
pub struct Rounded {
    words: Vec<[i16; 2]>,
    scales: Vec<f32>,
    depth: usize,
}

impl Prepared for Rounded {
    fn new(matrix: &Dense, columns: Range<usize>) -> Self {
        let view = matrix.view().columns(columns);
        let (depth, stride) = (view.columns, view.columns.div_ceil(2));
        let (mut words, mut scales) = (vec![[0; 2]; view.rows * stride], vec![0.0; view.rows]);
        words.par_chunks_mut(stride).zip(&mut scales).enumerate().with_min_len(16).for_each(
            |(row, (words, unit))| {
                vectorised! {
                    let values = view.row::<f32>(row);
                    *unit = scale(dot(values, values), depth);
                    let inverse = unit.recip();
                    for (whole, &value) in words.as_flattened_mut().iter_mut().zip(values) {
                        *whole = nearest(value, inverse) as i16;
                    }
                }
            },
        );
        Self { words, scales, depth }
    }

    fn factor(&self) -> impl Factor {
        Fixed { words: &self.words, stride: self.depth.div_ceil(2), scales: &self.scales, depth: self.depth }
    }
}

/// Part of a [`Rounded`] matrix.
#[derive(Clone, Copy)]
struct Fixed<'a> {
    words: &'a [[i16; 2]],
    stride: usize,
    scales: &'a [f32],
    depth: usize,
}

impl Factor for Fixed<'_> {
    const PER_WORD: usize = 2;
    const GRAIN: usize = 64;

    fn shape(&self) -> [usize; 2] {
        [self.scales.len(), self.depth]
    }

    fn part(self, rows: Range<usize>, depth: Range<usize>) -> Self {
        let words = &self.words[rows.start * self.stride + depth.start / 2..];
        Self { words, scales: &self.scales[rows], depth: depth.len(), ..self }
    }

    /// By way of bf16, which is how most weights come. A panel ends in a line of scales.
    fn pack(right: Right, panels: &mut Panels) {
        panels.pack_with_spare::<bf16>(right, 1);
        for panel in 0..right.columns().div_ceil(PANEL) {
            let (scales, lines) = panels.panel_mut(panel).split_last_mut().expect("it has a spare line");
            vectorised! { round(lines, scales) }
        }
    }

    fn multiply(self, right: &Panels, columns: usize, sums: Sums) {
        assert!(ISA.has_fixed && self.scales.len() <= TILE_ROWS, "16-bit operands need AVX2");
        #[cfg(target_arch = "x86_64")]
        for panel in 0..columns.div_ceil(PANEL) {
            let (panel, sums) =
                (right.panel(panel), Sums { values: &mut sums.values[panel * PANEL..], ..sums });
            // SAFETY: this CPU has the instructions.
            unsafe {
                match self.scales.len() {
                    1 => self.tile::<1>(panel, sums),
                    2 | 3 => self.tile::<3>(panel, sums),
                    _ => self.tile::<TILE_ROWS>(panel, sums),
                }
            }
        }
    }
}

/// Turns pairs of bf16 into pairs of integers.
#[inline(always)]
fn round(lines: &mut [Line], scales: &mut Line) {
    let pair = |word: u32| [word << 16, word & 0xffff_0000].map(f32::from_bits);
    let mut squares = [0.0; PANEL];
    for line in &*lines {
        for (sum, word) in squares.iter_mut().zip(line.0) {
            let [low, high] = pair(word);
            *sum += low.mul_add(low, high * high);
        }
    }
    let mut inverses = [0.0; PANEL];
    for (word, inverse, squares) in izip!(&mut scales.0, &mut inverses, squares) {
        let unit = scale(squares, 2 * lines.len());
        (*word, *inverse) = (unit.to_bits(), unit.recip());
    }
    for line in lines {
        for (word, inverse) in line.0.iter_mut().zip(inverses) {
            let [low, high] = pair(*word);
            *word = nearest(low, inverse) & 0xffff | nearest(high, inverse) << 16;
        }
    }
}

impl Fixed<'_> {
    /// Of fewer than `ROWS` rows, it repeats the last.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn tile<const ROWS: usize>(self, panel: &[Line], sums: Sums) {
        use std::arch::x86_64::*;
        let (scales, lines) = panel.split_last().expect("a line of scales");
        let own = |row: usize| row.min(self.scales.len() - 1);
        let mut rows = [&self.words[..lines.len()]; ROWS];
        for (row, words) in rows.iter_mut().enumerate() {
            *words = &self.words[own(row) * self.stride..][..lines.len()];
        }
        for first in (0..PANEL).step_by(16) {
            let mut wholes = [[_mm256_setzero_si256(); 2]; ROWS];
            for (step, line) in lines.iter().enumerate() {
                let right: [__m256i; 2] =
                    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&line.0[first..][..16]));
                for row in 0..ROWS {
                    let left = _mm256_set1_epi32(bytemuck::cast(rows[row][step]));
                    for (whole, right) in wholes[row].iter_mut().zip(right) {
                        *whole = _mm256_add_epi32(*whole, _mm256_madd_epi16(left, right));
                    }
                }
            }
            let units: &[f32] = bytemuck::cast_slice(&scales.0[first..][..16]);
            for (row, wholes) in bytemuck::cast_slice::<_, [i32; 16]>(&wholes).iter().enumerate() {
                let (target, unit) =
                    (&mut sums.values[row * sums.stride + first..][..16], self.scales[own(row)]);
                let mut totals = [0.0; 16];
                if sums.add {
                    totals.copy_from_slice(target);
                }
                for column in 0..16 {
                    totals[column] = (wholes[column] as f32 * unit).mul_add(units[column], totals[column]);
                }
                target.copy_from_slice(&totals);
            }
        }
    }
}

#[test]
fn no_sum_overflows_or_loses_its_scale() {
    use super::product::{product, unchanged};
    use super::view::View;
    if !ISA.has_fixed {
        return;
    }
    // A row times itself is the largest sum that there is.
    let spike = [vec![3.0], vec![0.0; 500]].concat();
    for (row, expected) in [
        (vec![-2.0f32; 14_337], 57_348.0),
        (spike, 9.0),
        (vec![0.0; 64], 0.0),
        (vec![2f32.powi(-50); 64], 2f32.powi(-94)),
        (vec![2f32.powi(50); 64], 2f32.powi(106)),
    ] {
        let matrix = Dense::of_data(burn::tensor::TensorData::new(row.clone(), [1, row.len()]));
        let (left, right) = (Rounded::whole(&matrix), Right::Transposed(View::new(&row, row.len())));
        let sum = product::<_, f32>(&[vec![(left.factor(), right)]], None, unchanged).values::<f32>()[0];
        assert!((sum - expected).abs() <= 3e-3 * expected, "{sum} for {expected}");
    }
}
