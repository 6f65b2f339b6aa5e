//! Filling a new matrix from many threads.

use burn::tensor::TensorData;
use rayon::prelude::*;

use super::math::Operand;
use super::view::Dense;

/// A new matrix that threads fill in disjoint pieces. Until then it holds arbitrary numbers, since
/// clearing it would cost as much as some kernels do.
pub struct Output<E> {
    values: Vec<E>,
    start: *mut E,
    shape: [usize; 2],
}

// SAFETY: `start` points into `values`, and `piece` makes its callers keep threads apart.
unsafe impl<E: Operand> Sync for Output<E> {}

impl<E: Operand> Output<E> {
    pub fn new(rows: usize, columns: usize) -> Self {
        let mut values = Vec::with_capacity(rows * columns);
        let start: *mut E = values.as_mut_ptr();
        // SAFETY: for all the compiler knows the assembly writes the memory, and any bits are a valid `E`.
        unsafe {
            std::arch::asm!("/* {} */", in(reg) start, options(nostack, preserves_flags));
            values.set_len(rows * columns);
        }
        Self { start, values, shape: [rows, columns] }
    }

    /// # Safety
    /// No two pieces in use may overlap.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn piece(&self, row: usize, column: usize, length: usize) -> &mut [E] {
        assert!(row < self.shape[0] && column + length <= self.shape[1]);
        // SAFETY: in bounds, as just checked.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.shape[1] + column), length) }
    }

    pub fn finish(self) -> Dense {
        Dense::of_data(TensorData::new(self.values, self.shape))
    }
}

/// A matrix made row by row on all cores. `fill` must write its whole row.
pub fn by_rows<E: Operand>(rows: usize, columns: usize, fill: impl Fn(usize, &mut [E]) + Sync) -> Dense {
    const ELEMENTS_WORTH_A_THREAD: usize = 1 << 14;
    let output = Output::new(rows, columns);
    (0..rows).into_par_iter().with_min_len(ELEMENTS_WORTH_A_THREAD.div_ceil(columns)).for_each(|row| {
        // SAFETY: each row is given out once.
        fill(row, unsafe { output.piece(row, 0, columns) });
    });
    output.finish()
}
