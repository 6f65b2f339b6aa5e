//! Products in 8 bits (AVX-512 VNNI), at twice the rate of bf16.
//!
//! Only input gradients are computed so: their errors just add up, where the forward pass would
//! amplify its own. Both operands have a scale for each [`GROUP`] of their depth, and are first
//! [`mix`]ed along it, so that a few large values do not cost the others their precision.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use itertools::izip;
use rayon::prelude::*;

use super::isa::{ISA, vectorised};
use super::line::{Line, PANEL};
use super::math::nearest;
use super::pack::{Panels, Right};
use super::product::{Factor, Prepared, pieces};
use super::tile::{Sums, TILE_ROWS};
use super::view::Dense;

const GROUP: usize = 128;
/// The depth that is mixed together.
const BLOCK: usize = 64;
/// A group of a panel: a line for each four of its depth, then one of scales.
const LINES: usize = GROUP / 4 + 1;

/// Part of a row of the left operand.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Group {
    values: [[u8; 4]; GROUP / 4],
    scale: f32,
    /// Undoes the 128 that is added to the right operand, since the instruction takes it unsigned.
    start: i32,
}

/// A matrix in 8 bits.
pub struct Quantised {
    groups: Vec<Group>,
    depth: usize,
}

/// A Hadamard transform of the eighths of a block. Applied to both operands, it multiplies their
/// product by 8.
#[inline(always)]
fn mix<const EIGHTH: usize>(block: &mut [f32]) {
    let eighths: &mut [[f32; EIGHTH]; 8] = block.as_chunks_mut().0.try_into().expect("a whole block");
    for place in 0..EIGHTH {
        let mut x = [0.0; 8];
        (0..8).for_each(|eighth| x[eighth] = eighths[eighth][place]);
        for _ in 0..3 {
            let [a, b, c, d, e, f, g, h] = x;
            x = [a + b, c + d, e + f, g + h, a - b, c - d, e - f, g - h];
        }
        (0..8).for_each(|eighth| eighths[eighth][place] = x[eighth]);
    }
}

/// Orders as the absolute value does.
#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.abs().to_bits()
}

/// The scale of values up to this magnitude, and its inverse.
#[inline(always)]
fn scales(largest: u32) -> (f32, f32) {
    let scale = f32::from_bits(largest) * (1.0 / 127.0);
    (scale, 1.0 / scale.max(f32::MIN_POSITIVE))
}

impl Group {
    #[inline(always)]
    fn set(&mut self, values: &mut [f32; GROUP]) {
        for block in values.as_chunks_mut::<BLOCK>().0 {
            mix::<{ BLOCK / 8 }>(block);
        }
        let (scale, inverse) = scales(values.iter().fold(0, |top, &value| magnitude(value).max(top)));
        let mut sum = 0;
        for (byte, value) in self.values.as_flattened_mut().iter_mut().zip(values) {
            *byte = nearest(*value, inverse) as u8;
            sum += i32::from(*byte as i8);
        }
        (self.scale, self.start) = (scale / 8.0, -128 * sum);
    }
}

impl Prepared for Quantised {
    fn new(matrix: &Dense, columns: Range<usize>) -> Self {
        let view = matrix.view().columns(columns);
        let stride = view.columns.div_ceil(GROUP);
        let mut groups = vec![Group::zeroed(); view.rows * stride];
        groups.par_chunks_mut(stride).enumerate().with_min_len(16).for_each(|(row, groups)| {
            vectorised! {
                for (group, columns) in groups.iter_mut().zip(pieces(0..view.columns, GROUP)) {
                    let mut values = [0.0; GROUP];
                    view.columns(columns.clone()).read_row(row, &mut values[..columns.len()]);
                    group.set(&mut values);
                }
            }
        });
        Self { groups, depth: view.columns }
    }

    fn factor(&self) -> impl Factor {
        let stride = self.depth.div_ceil(GROUP);
        Coarse { groups: &self.groups, stride, rows: self.groups.len() / stride, depth: self.depth }
    }
}

/// Part of a [`Quantised`] matrix.
#[derive(Clone, Copy)]
struct Coarse<'a> {
    groups: &'a [Group],
    stride: usize,
    rows: usize,
    depth: usize,
}

impl Factor for Coarse<'_> {
    const PER_WORD: usize = 4;
    const GRAIN: usize = GROUP;

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.depth]
    }

    fn part(self, rows: Range<usize>, depth: Range<usize>) -> Self {
        let groups = &self.groups[rows.start * self.stride + depth.start / GROUP..];
        Self { groups, rows: rows.len(), depth: depth.len(), ..self }
    }

    fn pack(right: Right, panels: &mut Panels) {
        let Right::Plain(view) = right else { unreachable!("the backward reads weights as they lie") };
        let groups = view.rows.div_ceil(GROUP);
        let (lines, copy) = panels.room(groups * LINES, view.columns);
        let copy = Line::room::<[f32; PANEL]>(copy, GROUP);
        for (group, rows) in pieces(0..view.rows, GROUP).enumerate() {
            for (panel, columns) in pieces(0..view.columns, PANEL).enumerate() {
                let (part, copy) = (view.columns(columns), &mut copy[..rows.len().next_multiple_of(BLOCK)]);
                vectorised! {
                    copy[rows.len()..].fill([0.0; PANEL]);
                    for (row, target) in rows.clone().zip(&mut *copy) {
                        part.prefetch(row + GROUP..row + GROUP + 1);
                        part.read_row(row, &mut target[..part.columns]);
                    }
                    pack_group(copy, &mut lines[(panel * groups + group) * LINES..][..LINES]);
                }
            }
        }
    }

    fn multiply(self, right: &Panels, columns: usize, sums: Sums) {
        assert!(ISA.has_dots && self.rows <= TILE_ROWS, "8-bit operands need a CPU that multiplies them");
        #[cfg(target_arch = "x86_64")]
        for panel in 0..columns.div_ceil(PANEL) {
            let sums = Sums { values: &mut sums.values[panel * PANEL..], ..sums };
            // SAFETY: this CPU has the instructions.
            unsafe { self.tile(right.panel(panel), sums) }
        }
    }
}

#[inline(always)]
fn pack_group(rows: &mut [[f32; PANEL]], lines: &mut [Line]) {
    for block in rows.as_chunks_mut::<BLOCK>().0 {
        mix::<{ BLOCK / 8 * PANEL }>(block.as_flattened_mut());
    }
    let (mut largest, mut inverses) = ([0; PANEL], [0.0; PANEL]);
    for row in &*rows {
        largest.iter_mut().zip(row).for_each(|(top, &value)| *top = magnitude(value).max(*top));
    }
    let (last, lines) = lines.split_last_mut().expect("a line of scales");
    for (word, inverse, largest) in izip!(&mut last.0, &mut inverses, largest) {
        let scale;
        (scale, *inverse) = scales(largest);
        *word = scale.to_bits();
    }
    for (line, rows) in lines.iter_mut().zip(rows.as_chunks::<4>().0) {
        for column in 0..PANEL {
            let byte = |place: usize| (nearest(rows[place][column], inverses[column]) & 0xff) << (8 * place);
            line.0[column] = (byte(0) | byte(1) | byte(2) | byte(3)) ^ 0x8080_8080;
        }
    }
}

/// Repeats a block for each row of a tile. In a loop, the sums would not stay in registers.
#[cfg(target_arch = "x86_64")]
macro_rules! each_row {
    ($row:ident => $body:expr) => {
        each_row!($row => $body; 0 1 2 3 4 5)
    };
    ($row:ident => $body:expr; $($index:literal)*) => {
        [$({ let $row: usize = $index; $body }),*]
    };
}

impl Coarse<'_> {
    /// Always a whole tile: one of fewer rows repeats its last.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn tile(self, panel: &[Line], sums: Sums) {
        use std::arch::x86_64::*;
        let panel = panel.as_chunks::<LINES>().0;
        let rows = each_row!(row => &self.groups[row.min(self.rows - 1) * self.stride..][..panel.len()]);
        let mut totals = [[_mm512_setzero_ps(); 4]; TILE_ROWS];
        if sums.add {
            totals = each_row!(row => bytemuck::pod_read_unaligned(bytemuck::cast_slice(&sums.values[row * sums.stride..][..PANEL])));
        }
        for (index, lines) in panel.iter().enumerate() {
            let groups = each_row!(row => &rows[row][index]);
            let mut whole = each_row!(row => [_mm512_set1_epi32(groups[row].start); 4]);
            let steps = (self.depth - index * GROUP).next_multiple_of(BLOCK).min(GROUP) / 4;
            for (step, line) in lines[..steps].iter().enumerate() {
                // The next tile's rows, in turn.
                let ahead = std::ptr::from_ref(groups[0]).wrapping_add((TILE_ROWS + step % 8) * self.stride);
                _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_byte_add(step / 8 * 64).cast());
                let right: [__m512i; 4] = bytemuck::cast(line.0);
                each_row!(row => {
                    let left = _mm512_set1_epi32(i32::from_ne_bytes(groups[row].values[step]));
                    for vector in 0..4 {
                        whole[row][vector] = _mm512_dpbusd_epi32(whole[row][vector], right[vector], left);
                    }
                });
            }
            let scales: [__m512; 4] = bytemuck::cast(lines[LINES - 1].0);
            each_row!(row => for vector in 0..4 {
                let term = _mm512_mul_ps(_mm512_cvtepi32_ps(whole[row][vector]), _mm512_set1_ps(groups[row].scale));
                totals[row][vector] = _mm512_fmadd_ps(term, scales[vector], totals[row][vector]);
            });
            // Opaque, so that the totals stay in memory and leave the registers to the loop above.
            std::hint::black_box(&mut totals);
        }
        for (row, totals) in totals.iter().enumerate() {
            sums.values[row * sums.stride..][..PANEL].copy_from_slice(bytemuck::cast_slice(totals));
        }
    }
}
