//! Small f32 matrices in a cube's shared memory, and their products.

use cubecl::prelude::*;

use crate::kernels::gpu::launch::UNITS;

/// A tile's rows are padded, so that a column does not lie in one bank of the memory.
pub fn stride(columns: usize) -> usize {
    columns | 1
}

#[derive(CubeType)]
pub struct Tile {
    values: SharedMemory<f32>,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    columns: usize,
}

/// Which operands of a product are transposed, and whether it is added to what the result holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    left: bool,
    right: bool,
    add: bool,
}

/// `C = A·Bᵀ`
pub const SCORE: Form = Form { left: false, right: true, add: false };
/// `C += A·B`
pub const GATHER: Form = Form { left: false, right: false, add: true };
/// `C += Aᵀ·B`
pub const SCATTER: Form = Form { left: true, right: false, add: true };

#[cube]
impl Tile {
    /// Of zeros, once the cube has synchronised.
    pub fn new(#[comptime] rows: usize, #[comptime] columns: usize) -> Tile {
        let length = comptime!(rows * stride(columns));
        let mut values = SharedMemory::<f32>::new(length);
        for at in range_stepped(UNIT_POS as usize, length, UNITS) {
            values[at] = 0.0;
        }
        Tile { values, rows, columns }
    }

    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.values[row * comptime!(stride(self.columns)) + column]
    }

    pub fn set(&mut self, row: usize, column: usize, value: f32) {
        self.values[row * comptime!(stride(self.columns)) + column] = value;
    }

    fn operand(&self, row: usize, column: usize, #[comptime] is_transposed: bool) -> f32 {
        if is_transposed { self.get(column, row) } else { self.get(row, column) }
    }
}

#[cube]
pub fn multiply(left: &Tile, right: &Tile, sums: &mut Tile, #[comptime] form: Form) {
    let depth = comptime!(if form.left { left.rows } else { left.columns });
    for at in range_stepped(UNIT_POS as usize, comptime!(sums.rows * sums.columns), UNITS) {
        let (row, column) = (at / sums.columns, at % sums.columns);
        let mut sum = 0.0f32;
        if comptime!(form.add) {
            sum = sums.get(row, column);
        }
        for step in 0..depth {
            sum += left.operand(row, step, form.left) * right.operand(step, column, form.right);
        }
        sums.set(row, column, sum);
    }
}
