//! The innermost product: a few rows times one panel, summed in registers.

use pulp::{Simd, WithSimd};

use super::isa::ISA;
use super::line::{Line, PANEL};
use super::math::Operand;
use super::pack::{Left, Panels};

/// Six rows of four vectors leave just enough registers for the operands.
pub const TILE_ROWS: usize = 6;

/// Where a product goes: rows of f32 that are `stride` apart, a multiple of [`PANEL`].
pub struct Sums<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
    /// Whether the product is added to what is there.
    pub add: bool,
}

/// Multiplies `left` with the first `columns` of `right`, on this thread.
pub fn multiply<E: Operand>(left: Left<E>, right: &Panels, columns: usize, sums: Sums) {
    for first in (0..left.rows).step_by(TILE_ROWS) {
        let left = left.part(first..left.rows.min(first + TILE_ROWS), 0..left.depth);
        for panel in 0..columns.div_ceil(PANEL) {
            let values = &mut sums.values[first * sums.stride + panel * PANEL..];
            let (panel, sums) = (right.panel(panel), Sums { values, ..sums });
            match left.rows {
                1 => Tile::<E, 1> { left, panel, sums }.run(),
                2 => Tile::<E, 2> { left, panel, sums }.run(),
                3 => Tile::<E, 3> { left, panel, sums }.run(),
                4 => Tile::<E, 4> { left, panel, sums }.run(),
                5 => Tile::<E, 5> { left, panel, sums }.run(),
                _ => Tile::<E, TILE_ROWS> { left, panel, sums }.run(),
            }
        }
    }
}

struct Tile<'a, E, const ROWS: usize> {
    left: Left<'a, E>,
    panel: &'a [Line],
    sums: Sums<'a>,
}

impl<E: Operand, const ROWS: usize> Tile<'_, E, ROWS> {
    #[inline(always)]
    fn run(self) {
        let (left, last) = (self.left, self.left.depth - 1);
        let end = last / E::PER_WORD * left.step_stride + (last % E::PER_WORD + 1) * size_of::<E>();
        assert!((ROWS - 1) * left.row_stride + end <= left.bytes.len());
        assert!(last / E::PER_WORD < self.panel.len());
        if E::PER_WORD == 1 {
            return ISA.arch.dispatch(self);
        }
        assert!(ISA.has_dots, "bf16 operands need a CPU that multiplies them");
        #[cfg(target_arch = "x86_64")]
        // SAFETY: this CPU has the instructions.
        unsafe {
            self.bf16_avx512()
        }
    }

    /// # Safety
    /// `row` and `step` must lie in the left operand, whose extent `run` has checked.
    #[inline(always)]
    unsafe fn read<T>(&self, row: usize, step: usize) -> T {
        let offset = row * self.left.row_stride + step * self.left.step_stride;
        unsafe { self.left.bytes.as_ptr().add(offset).cast::<T>().read_unaligned() }
    }

    /// Lets `steps` add to the sums of `VECTORS` vectors of columns, from `column` on.
    #[inline(always)]
    fn strip<V: bytemuck::Pod, const VECTORS: usize>(
        &mut self,
        column: usize,
        steps: impl FnOnce(&Self, &mut [[V; VECTORS]; ROWS]),
    ) {
        let width = size_of::<[V; VECTORS]>() / 4;
        let mut sums = [[V::zeroed(); VECTORS]; ROWS];
        if self.sums.add {
            for (row, sums) in sums.iter_mut().enumerate() {
                let values = &self.sums.values[row * self.sums.stride + column..][..width];
                *sums = bytemuck::pod_read_unaligned(bytemuck::cast_slice(values));
            }
        }
        steps(self, &mut sums);
        for (row, sums) in sums.iter().enumerate() {
            self.sums.values[row * self.sums.stride + column..][..width]
                .copy_from_slice(bytemuck::cast_slice(sums));
        }
    }

    #[inline(always)]
    fn f32_strips<S: Simd, const VECTORS: usize>(mut self, simd: S) {
        let width = VECTORS * size_of::<S::f32s>() / 4;
        for column in (0..PANEL).step_by(width) {
            self.strip::<S::f32s, VECTORS>(
                column,
                #[inline(always)]
                |tile, sums| {
                    for (step, line) in tile.panel[..tile.left.depth].iter().enumerate() {
                        let right: [S::f32s; VECTORS] =
                            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&line.0[column..][..width]));
                        for (row, sums) in sums.iter_mut().enumerate() {
                            // SAFETY: both are in range.
                            let left = simd.splat_f32s(unsafe { tile.read(row, step) });
                            for (sum, right) in sums.iter_mut().zip(right) {
                                *sum = simd.mul_add_e_f32s(left, right, *sum);
                            }
                        }
                    }
                },
            );
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    fn bf16_avx512(mut self) {
        use std::arch::x86_64::*;
        let add = |sums: &mut [__m512; 4], word: u32, line: &Line| {
            let left: __m512bh = bytemuck::cast(_mm512_set1_epi32(word as i32));
            for (sum, right) in sums.iter_mut().zip(bytemuck::cast::<_, [__m512bh; 4]>(line.0)) {
                *sum = _mm512_dpbf16_ps(*sum, left, right);
            }
        };
        self.strip(0, |tile, sums| {
            let whole = tile.left.depth / 2;
            for (step, line) in tile.panel[..whole].iter().enumerate() {
                // The next tile's rows, in turn.
                let ahead = (ROWS + step % 8) * tile.left.row_stride + step * tile.left.step_stride;
                _mm_prefetch::<_MM_HINT_T1>(tile.left.bytes.as_ptr().wrapping_add(ahead).cast());
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: both are in range.
                    add(sums, unsafe { tile.read(row, step) }, line);
                }
            }
            if tile.left.depth % 2 == 1 {
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the first half of the last word is in range.
                    add(sums, unsafe { tile.read::<u16>(row, whole) }.into(), &tile.panel[whole]);
                }
            }
        });
    }
}

impl<E: Operand, const ROWS: usize> WithSimd for Tile<'_, E, ROWS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if S::REGISTER_COUNT >= 32 { self.f32_strips::<S, 4>(simd) } else { self.f32_strips::<S, 2>(simd) }
    }
}
