//! Reading Burn's tensors in place.

use std::ops::Range;

use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Tensor, TensorData, TensorMetadata, TensorPrimitive};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::math::{Operand, convert};
use super::{Cpu, Matrix};

/// A tensor whose elements lie row after row.
#[derive(Clone)]
pub struct Dense(FlexTensor);

impl Dense {
    pub fn new<const D: usize>(tensor: Tensor<Cpu, D>) -> Self {
        Self(tensor.into_primitive().tensor().to_contiguous())
    }

    pub fn of<const D: usize>(tensor: &Tensor<Cpu, D>) -> Self {
        Self::new(tensor.clone())
    }

    pub fn of_data(data: TensorData) -> Self {
        Self(FlexTensor::from_data(data))
    }

    pub fn values<E: Operand>(&self) -> &[E] {
        self.0.storage()
    }

    /// Copies the elements first only if another tensor shares them.
    pub fn values_mut<E: Operand>(&mut self) -> &mut [E] {
        self.0.storage_mut()
    }

    pub fn view(&self) -> View<'_> {
        let shape = self.0.shape();
        View::of_bytes(self.0.bytes(), self.0.dtype(), shape[0], shape[1])
    }

    pub fn into_matrix(self) -> Matrix {
        Tensor::from_primitive(TensorPrimitive::Float(self.0))
    }
}

/// Part of a row-major matrix of f32, bf16 or f16.
#[derive(Clone, Copy)]
pub struct View<'a> {
    bytes: &'a [u8],
    pub dtype: DType,
    /// Bytes from one row to the next.
    stride: usize,
    /// Where set, the view consists of these rows.
    picks: Option<&'a [u32]>,
    pub rows: usize,
    pub columns: usize,
}

impl<'a> View<'a> {
    fn of_bytes(bytes: &'a [u8], dtype: DType, rows: usize, columns: usize) -> Self {
        Self { bytes, dtype, stride: columns * dtype.size(), picks: None, rows, columns }
    }

    pub fn new<E: Operand>(values: &'a [E], columns: usize) -> Self {
        Self::of_bytes(bytemuck::cast_slice(values), E::dtype(), values.len() / columns, columns)
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        let rows = range.len();
        match self.picks {
            Some(picks) => Self { picks: Some(&picks[range]), rows, ..self },
            None => Self { bytes: &self.bytes[range.start * self.stride..], rows, ..self },
        }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.columns);
        Self { bytes: &self.bytes[range.start * self.dtype.size()..], columns: range.len(), ..self }
    }

    pub fn pick(self, picks: &'a [u32]) -> Self {
        Self { picks: Some(picks), rows: picks.len(), ..self }
    }

    /// The bytes from the first element on, and the stride, of a view of evenly spaced rows.
    pub fn strided(&self) -> (&'a [u8], usize) {
        assert!(self.picks.is_none());
        (self.bytes, self.stride)
    }

    #[inline(always)]
    pub fn row_bytes(&self, row: usize) -> &'a [u8] {
        let row = self.picks.map_or(row, |picks| picks[row] as usize);
        &self.bytes[row * self.stride..][..self.columns * self.dtype.size()]
    }

    #[inline(always)]
    pub fn row<E: Operand>(&self, row: usize) -> &'a [E] {
        debug_assert_eq!(self.dtype, E::dtype());
        bytemuck::cast_slice(self.row_bytes(row))
    }

    /// Starts to bring those of `rows` that exist into the L2 cache.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>) {
        for row in rows.start..rows.end.min(self.rows) {
            let row = self.row_bytes(row);
            for _byte in row.iter().step_by(64).chain(row.last()) {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: every x86-64 has this instruction, and it changes nothing.
                unsafe {
                    std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(
                        std::ptr::from_ref(_byte).cast(),
                    );
                }
            }
        }
    }

    /// Copies a row, converting it to `E`.
    #[inline(always)]
    pub fn read_row<E: Operand>(&self, row: usize, target: &mut [E]) {
        match self.dtype {
            dtype if dtype == E::dtype() => target.copy_from_slice(self.row(row)),
            DType::F32 => convert(self.row::<f32>(row), target),
            DType::BF16 => convert(self.row::<bf16>(row), target),
            _ => {
                let mut wide = [0.0; 64];
                let source: &[f16] = bytemuck::cast_slice(self.row_bytes(row));
                for (source, target) in source.chunks(64).zip(target.chunks_mut(64)) {
                    source.convert_to_f32_slice(&mut wide[..source.len()]);
                    convert(&wide, target);
                }
            }
        }
    }
}
