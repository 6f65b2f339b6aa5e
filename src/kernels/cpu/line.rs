//! The unit that a packed operand is made of.

use bytemuck::{Pod, Zeroable};

/// The columns of a panel: four AVX-512 vectors.
pub const PANEL: usize = 64;

/// One step of a product: for each column of a panel, as many consecutive values as make a word.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [u32; PANEL]);

impl Line {
    /// Aligned room for `length` values in a buffer that only grows. It holds what it last held.
    pub fn room<T: Pod>(buffer: &mut Vec<Line>, length: usize) -> &mut [T] {
        let lines = (length * size_of::<T>()).div_ceil(size_of::<Line>());
        buffer.resize(buffer.len().max(lines), Line::zeroed());
        &mut bytemuck::cast_slice_mut(buffer)[..length]
    }
}
