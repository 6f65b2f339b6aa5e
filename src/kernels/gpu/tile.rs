//! Small matrices in a cube's shared memory, and their products.

use cubecl::prelude::*;

use super::launch::UNITS;

/// The side of a tensor core's operands.
pub const CORE: usize = 16;
/// The units that share a tensor core.
const PLANE: usize = 32;

/// A tile's rows are padded, so that a column does not lie in one bank of the memory.
pub fn stride(columns: usize, on_cores: bool) -> usize {
    if on_cores { columns + 8 } else { columns | 1 }
}

#[derive(CubeType)]
pub struct Tile<E: Float> {
    values: SharedMemory<E>,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    columns: usize,
    #[cube(comptime)]
    stride: usize,
    /// Then both sides are multiples of [`CORE`].
    #[cube(comptime)]
    on_cores: bool,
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

fn layout(is_transposed: bool) -> cmma::MatrixLayout {
    if is_transposed { cmma::MatrixLayout::ColMajor } else { cmma::MatrixLayout::RowMajor }
}

#[cube]
impl<E: Float> Tile<E> {
    /// Of zeros, once the cube has synchronised.
    pub fn new(#[comptime] rows: usize, #[comptime] columns: usize, #[comptime] on_cores: bool) -> Tile<E> {
        let stride = comptime!(stride(columns, on_cores));
        let mut values = SharedMemory::<E>::new_aligned(comptime!(rows * stride), 32usize);
        for at in range_stepped(UNIT_POS as usize, comptime!(rows * stride), UNITS) {
            values[at] = E::new(0.0);
        }
        Tile::<E> { values, rows, columns, stride, on_cores }
    }

    pub fn get(&self, row: usize, column: usize) -> f32 {
        f32::cast_from(self.values[row * self.stride + column])
    }

    pub fn set(&mut self, row: usize, column: usize, value: f32) {
        self.values[row * self.stride + column] = E::cast_from(value);
    }

    fn place(&self, row: usize, column: usize, #[comptime] is_transposed: bool) -> usize {
        if is_transposed { column * self.stride + row } else { row * self.stride + column }
    }

    /// The tile from this place on.
    fn rest(&self, row: usize, column: usize, #[comptime] is_transposed: bool) -> Slice<E> {
        self.values.slice(self.place(row, column, is_transposed), comptime!(self.rows * self.stride))
    }
}

#[cube]
pub fn multiply<E: Float>(left: &Tile<E>, right: &Tile<E>, sums: &mut Tile<f32>, #[comptime] form: Form) {
    let depth = comptime!(if form.left { left.rows } else { left.columns });
    if comptime!(sums.on_cores) {
        let across = comptime!(sums.columns / CORE);
        for piece in
            range_stepped(UNIT_POS as usize / PLANE, comptime!(sums.rows / CORE * across), UNITS / PLANE)
        {
            let (row, column) = (piece / across * CORE, piece % across * CORE);
            let sum = cmma::Matrix::<f32>::from_value(
                cmma::MatrixIdent::Accumulator,
                CORE,
                CORE,
                CORE,
                cmma::MatrixLayout::Undefined,
                0.0,
            );
            if comptime!(form.add) {
                cmma::load_with_layout(
                    &sum,
                    &sums.rest(row, column, false),
                    comptime!(sums.stride as u32),
                    cmma::MatrixLayout::RowMajor,
                );
            }
            #[unroll]
            for step in 0..comptime!(depth / CORE) {
                let a = cmma::Matrix::<E>::from_slice(
                    cmma::MatrixIdent::A,
                    CORE,
                    CORE,
                    CORE,
                    comptime!(layout(form.left)),
                    &left.rest(row, step * CORE, form.left),
                    comptime!(left.stride as u32),
                );
                let b = cmma::Matrix::<E>::from_slice(
                    cmma::MatrixIdent::B,
                    CORE,
                    CORE,
                    CORE,
                    comptime!(layout(form.right)),
                    &right.rest(step * CORE, column, form.right),
                    comptime!(right.stride as u32),
                );
                cmma::execute::<E, E, f32, f32>(&a, &b, &sum, &sum);
            }
            let start = sums.place(row, column, false);
            cmma::store(
                &mut sums.values.slice_mut(start, comptime!(sums.rows * sums.stride)),
                &sum,
                comptime!(sums.stride as u32),
                cmma::MatrixLayout::RowMajor,
            );
        }
    } else {
        for at in range_stepped(UNIT_POS as usize, comptime!(sums.rows * sums.columns), UNITS) {
            let (row, column) = (at / sums.columns, at % sums.columns);
            let mut sum = 0.0f32;
            if comptime!(form.add) {
                sum = sums.get(row, column);
            }
            for step in 0..depth {
                sum += f32::cast_from(left.values[left.place(row, step, form.left)])
                    * f32::cast_from(right.values[right.place(step, column, form.right)]);
            }
            sums.set(row, column, sum);
        }
    }
}
