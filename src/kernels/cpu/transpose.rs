//! Turning the rows of a matrix into the columns of a panel.

use super::line::Line;
use super::view::View;

/// Rows are transposed this many at a time.
pub const GROUP: usize = 16;

/// Writes the words of each row of `group` down a column of `panel`, from column `first` on.
pub fn transpose(group: View, panel: &mut [Line], first: usize) {
    let rows: [&[u8]; GROUP] = std::array::from_fn(|row| group.row_bytes(row.min(group.rows - 1)));
    let done = match super::isa::ISA.arch {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: this CPU has AVX-512.
        pulp::Arch::V4(_) => return unsafe { transpose_avx512(rows, panel, first) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: this CPU has AVX2.
        pulp::Arch::V3(_) => unsafe { transpose_avx2(rows, panel, first) },
        _ => 0,
    };
    for (column, row) in (first..).zip(rows) {
        let (words, rest) = row.as_chunks::<4>();
        let half = rest.first_chunk().map(|&[low, high]| [low, high, 0, 0]);
        for (line, word) in panel[done..].iter_mut().zip(words[done..].iter().chain(&half)) {
            line.0[column] = u32::from_le_bytes(*word);
        }
    }
}

/// The CPU does not foresee sixteen short streams, and generation is bound by this memory.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse")]
fn prefetch_next_group(rows: &[&[u8]; GROUP], row: usize, offset: usize) {
    use std::arch::x86_64::*;
    let next_group = rows[1].as_ptr().addr().wrapping_sub(rows[0].as_ptr().addr()).wrapping_mul(GROUP);
    _mm_prefetch::<_MM_HINT_T1>(rows[row].as_ptr().wrapping_add(offset.wrapping_add(next_group)).cast());
}

/// Takes whole squares only, and gives the number of lines that it has filled.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn transpose_avx2(rows: [&[u8]; GROUP], panel: &mut [Line], first: usize) -> usize {
    use std::arch::x86_64::*;
    let done = rows[0].len() / 32 * 8;
    for (block, lines) in panel[..done].as_chunks_mut::<8>().0.iter_mut().enumerate() {
        for top in [0, 8] {
            let mut square = [_mm256_setzero_si256(); 8];
            for (row, vector) in (top..).zip(&mut square) {
                prefetch_next_group(&rows, row, 32 * block);
                *vector = bytemuck::pod_read_unaligned(&rows[row][32 * block..][..32]);
            }
            // Two perfect shuffles transpose each quarter of the square.
            for _ in 0..2 {
                let before = square;
                for upper in [0, 1, 4, 5] {
                    let (to, lower) = (upper / 4 * 4 + upper % 4 * 2, upper + 2);
                    square[to] = _mm256_unpacklo_epi32(before[upper], before[lower]);
                    square[to + 1] = _mm256_unpackhi_epi32(before[upper], before[lower]);
                }
            }
            for step in 0..4 {
                let left = _mm256_permute2x128_si256::<0x20>(square[step], square[step + 4]);
                let right = _mm256_permute2x128_si256::<0x31>(square[step], square[step + 4]);
                for (step, vector) in [(step, left), (step + 4, right)] {
                    lines[step].0[first + top..][..8].copy_from_slice(&bytemuck::cast::<_, [u32; 8]>(vector));
                }
            }
        }
    }
    done
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw")]
fn transpose_avx512(rows: [&[u8]; GROUP], panel: &mut [Line], first: usize) {
    use std::arch::x86_64::*;
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    for (block, lines) in panel.chunks_mut(GROUP).enumerate() {
        let offset = block * 64;
        let present = u64::MAX >> (64 - (rows[0].len() - offset).min(64));
        let mut square = [_mm512_setzero_si512(); GROUP];
        for (row, vector) in square.iter_mut().enumerate() {
            prefetch_next_group(&rows, row, offset);
            // SAFETY: the rows are equally long, and the mask stops at their end.
            *vector = unsafe { _mm512_maskz_loadu_epi8(present, rows[row].as_ptr().add(offset).cast()) };
        }
        // Four perfect shuffles of a 16 × 16 square transpose it.
        for _ in 0..4 {
            let before = square;
            for pair in 0..GROUP / 2 {
                square[2 * pair] = _mm512_permutex2var_epi32(before[pair], low, before[pair + 8]);
                square[2 * pair + 1] = _mm512_permutex2var_epi32(before[pair], high, before[pair + 8]);
            }
        }
        for (line, vector) in lines.iter_mut().zip(square) {
            line.0[first..first + GROUP].copy_from_slice(&bytemuck::cast::<_, [u32; GROUP]>(vector));
        }
    }
}
