//! A tiled matrix product without tensor cores, for `f32` where there is no vendor library.
//!
//! A cube computes 64 × 64 results, and each of its 64 units 8 × 8 of them in registers. The operands go through shared
//! memory, 16 steps of the inner dimension at a time.

use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, grid};
use crate::Result;
use crate::kernels::spec::{Destination, Matrix};

type Quad = Vector<f32, Const<4>>;

/// The rows, and the columns, of a cube's results.
pub(super) const TILE: usize = 64;
/// The steps of the inner dimension that are in shared memory at a time.
const DEPTH: usize = 16;
pub(super) const UNITS: usize = 64;
/// The quads in one step of a staged operand. The one to spare keeps steps in different banks of shared memory.
const STRIDE: usize = TILE / 4 + 1;

/// An operand as lines along the inner dimension: the rows of the left one, or the columns of the right one.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Lines {
    /// Where the first line starts in the buffer.
    pub start: usize,
    pub count: usize,
    /// From one line to the next.
    pub line_stride: usize,
    /// From one step of the inner dimension to the next.
    pub step_stride: usize,
}

/// One cube's tile of a row-major result.
#[derive(CubeType)]
pub(super) struct Tile {
    /// Where the whole result starts in its buffer.
    pub output_start: usize,
    pub first_row: usize,
    pub first_column: usize,
    /// The length of the inner dimension.
    pub depth: usize,
    /// Whether the product is added to what is there.
    pub accumulates: bool,
}

/// Copies `TILE` lines by `DEPTH` steps into shared memory, with zeros beyond the operand.
#[cube]
fn stage<F: Float>(
    staged: &mut Shared<[Quad]>,
    values: &[F],
    lines: &Lines,
    first_line: usize,
    first_step: usize,
    depth: usize,
) {
    for round in 0..comptime![DEPTH * TILE / 4 / UNITS] {
        // Neighbouring units read neighbouring values, whichever way the operand is stored.
        let task = round * UNITS + UNIT_POS as usize;
        let is_along_lines = lines.step_stride == 1;
        let step = select(is_along_lines, task % DEPTH, task / (TILE / 4));
        let quad = select(is_along_lines, task / DEPTH, task % (TILE / 4));
        let mut loaded = Quad::new(0.0f32);
        #[unroll]
        for lane in 0..4usize {
            let line = first_line + 4 * quad + lane;
            if line < lines.count && first_step + step < depth {
                loaded.insert(
                    lane,
                    f32::cast_from(
                        values[lines.start
                            + line * lines.line_stride
                            + (first_step + step) * lines.step_stride],
                    ),
                );
            }
        }
        staged[step * STRIDE + quad] = loaded;
    }
}

#[cube(launch)]
fn tiled_matmul<F: Float, O: Float>(
    a: &[F],
    b: &[F],
    output: &mut [O],
    rows: &Lines,
    columns: &Lines,
    depth: usize,
    accumulates: u32,
    #[define(F, O)] _dtypes: [ElemType; 2],
) {
    let tiles_across = (columns.count + TILE - 1) / TILE;
    let tile = Tile {
        output_start: 0usize,
        first_row: CUBE_POS / tiles_across * TILE,
        first_column: CUBE_POS % tiles_across * TILE,
        depth,
        accumulates: accumulates != 0,
    };
    multiply_tile::<F, O>(a, b, output, rows, columns, &tile);
}

/// All `UNITS` units of the cube must call this.
#[cube]
pub(super) fn multiply_tile<F: Float, O: Float>(
    a: &[F],
    b: &[F],
    output: &mut [O],
    rows: &Lines,
    columns: &Lines,
    tile: &Tile,
) {
    let mut staged_a = Shared::<[Quad]>::new_slice(comptime![DEPTH * STRIDE]);
    let mut staged_b = Shared::<[Quad]>::new_slice(comptime![DEPTH * STRIDE]);
    let first_row = tile.first_row;
    let first_column = tile.first_column;
    let depth = tile.depth;

    // A unit has a quad of rows in each half of the tile, and likewise of columns.
    let row_quad = UNIT_POS as usize / 8;
    let column_quad = UNIT_POS as usize % 8;
    let mut sums = Array::<Quad>::new(16usize);
    #[unroll]
    for at in 0..16usize {
        sums[at] = Quad::new(0.0f32);
    }

    for round in 0..(depth + DEPTH - 1) / DEPTH {
        stage::<F>(&mut staged_a, a, rows, first_row, round * DEPTH, depth);
        stage::<F>(
            &mut staged_b,
            b,
            columns,
            first_column,
            round * DEPTH,
            depth,
        );
        sync_cube();
        for step in 0..DEPTH {
            let b_left = staged_b[step * STRIDE + column_quad];
            let b_right = staged_b[step * STRIDE + column_quad + 8];
            #[unroll]
            for half in 0..2usize {
                let a_values = staged_a[step * STRIDE + row_quad + 8 * half];
                #[unroll]
                for lane in 0..4usize {
                    let a_value = Quad::new(a_values.extract(lane));
                    sums[8 * half + 2 * lane] += a_value * b_left;
                    sums[8 * half + 2 * lane + 1] += a_value * b_right;
                }
            }
        }
        sync_cube();
    }

    // Results go out through shared memory, a row of each unit's at a time, so that neighbours write neighbouring values.
    #[unroll]
    for own_row in 0..8usize {
        staged_a[row_quad * STRIDE + column_quad] = sums[2 * own_row];
        staged_a[row_quad * STRIDE + column_quad + 8] = sums[2 * own_row + 1];
        sync_cube();
        let column = first_column + UNIT_POS as usize;
        for quad in 0..8usize {
            let row = first_row + own_row / 4 * (TILE / 2) + 4 * quad + own_row % 4;
            if row < rows.count && column < columns.count {
                let mut sum = staged_a[quad * STRIDE + UNIT_POS as usize / 4]
                    .extract_dynamic(UNIT_POS as usize % 4);
                let at = tile.output_start + row * columns.count + column;
                if tile.accumulates {
                    sum += f32::cast_from(output[at]);
                }
                output[at] = O::cast_from(sum);
            }
        }
        sync_cube();
    }
}

/// The rows of `matrix`.
pub(super) fn rows_of(matrix: &Matrix) -> LinesLaunch {
    let [rows, _] = matrix.shape();
    if matrix.transposed {
        LinesLaunch::new(0, rows, 1, matrix.row_len)
    } else {
        LinesLaunch::new(0, rows, matrix.row_len, 1)
    }
}

impl Gpu {
    /// The buffer that a product of `len` values writes, and whether it must add to what is there.
    pub(crate) fn product_output(
        &self,
        destination: Destination,
        len: usize,
    ) -> Result<(Buffer, bool)> {
        match destination {
            Destination::New(dtype) => Ok((self.empty(len, dtype)?, false)),
            Destination::AddTo(sum) => Ok((Buffer::writable(sum)?, true)),
        }
    }

    /// Both operands must have one type.
    pub(super) fn matmul(
        &self,
        a: Matrix,
        b: Matrix,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let [row_count, depth] = a.shape();
        let [_, column_count] = b.shape();
        let (output, accumulates) = self.product_output(destination, row_count * column_count)?;
        let rows = rows_of(&a);
        let columns = rows_of(&b.clone().transposed());
        let a = Buffer::of(a.values)?;
        tiled_matmul::launch(
            &self.client,
            grid(row_count.div_ceil(TILE) * column_count.div_ceil(TILE)),
            CubeDim::new_1d(UNITS as u32),
            a.arg(),
            Buffer::of(b.values)?.arg(),
            output.arg(),
            rows,
            columns,
            depth,
            accumulates.into(),
            [a.elem(), output.elem()],
        );
        Ok(output.into_flat())
    }
}
