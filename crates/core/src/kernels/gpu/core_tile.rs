//! One tile of a matrix product on tensor cores.
//!
//! A cube of 8 planes computes 8 × 8 fragments, and each plane 2 × 4 of them. The operands go through
//! shared memory, with zeros beyond their edges, so any shape works.

use burn::cubecl;
use cubecl::prelude::*;

use super::matmul::{Lines, Tile};

/// The fragments along each side of a tile.
pub(super) const FRAGMENTS: usize = 8;
pub(super) const PLANES: usize = 8;
/// The steps of the inner dimension that are in shared memory at a time.
const DEPTH: usize = 32;
/// From one staged line to the next. The values to spare keep lines in different banks of shared
/// memory, and each line must start at a multiple of 16 bytes.
const STRIDE: usize = DEPTH + 8;
/// Tensor cores load from addresses that are multiples of this.
const ALIGNMENT: usize = 32;

/// Copies a tile's lines by `DEPTH` steps into shared memory.
#[cube]
fn stage<F: Float>(
    staged: &mut Shared<[F]>,
    values: &[F],
    lines: &Lines,
    first_line: usize,
    first_step: usize,
    depth: usize,
    #[comptime] tile_lines: usize,
    #[comptime] units: usize,
) {
    for round in 0..comptime![tile_lines * DEPTH / units] {
        // Neighbouring units read neighbouring values, whichever way the operand is stored.
        let task = round * units + UNIT_POS as usize;
        let is_along_lines = lines.step_stride == 1;
        let step = select(is_along_lines, task % DEPTH, task / tile_lines);
        let line = select(is_along_lines, task / DEPTH, task % tile_lines);
        let mut value = F::from_int(0);
        if first_line + line < lines.count && first_step + step < depth {
            value = values[lines.start
                + (first_line + line) * lines.line_stride
                + (first_step + step) * lines.step_stride];
        }
        staged[line * STRIDE + step] = value;
    }
}

/// The fragment of `staged` whose first value is at `start`.
#[cube]
fn operand<F: Float>(
    staged: &Shared<[F]>,
    start: usize,
    #[comptime] side: usize,
    #[comptime] ident: cmma::MatrixIdent,
    #[comptime] layout: cmma::MatrixLayout,
) -> cmma::Matrix<F> {
    // SAFETY: the next statement loads all of it.
    #[expect(unsafe_code)]
    let mut fragment = unsafe { cmma::Matrix::<F>::uninitialized(ident, side, side, side, layout) };
    cmma::load(
        &mut fragment,
        &staged[start..staged.len()],
        comptime![STRIDE as u32],
    );
    fragment
}

/// `side` is that of a fragment, and `plane` the units in a plane. All units of the cube must call this.
#[cube]
pub(super) fn multiply_tile_on_cores<F: Float, O: Float>(
    a: &[F],
    b: &[F],
    output: &mut [O],
    rows: &Lines,
    columns: &Lines,
    tile: &Tile,
    #[comptime] side: usize,
    #[comptime] plane: usize,
) {
    let tile_lines = comptime![FRAGMENTS * side];
    let units = comptime![PLANES * plane];
    let mut staged_a = Shared::<[F]>::new_aligned_slice(comptime![tile_lines * STRIDE], ALIGNMENT);
    let mut staged_b = Shared::<[F]>::new_aligned_slice(comptime![tile_lines * STRIDE], ALIGNMENT);
    let mut unpacked =
        Shared::<[f32]>::new_aligned_slice(comptime![PLANES * side * side], ALIGNMENT);

    let own_plane = UNIT_POS as usize / plane;
    let own_row = own_plane / 2 * 2 * side;
    let own_column = own_plane % 2 * 4 * side;
    let mut sums = Sequence::<cmma::Matrix<f32>>::new();
    #[unroll]
    for _ in 0..8usize {
        sums.push(cmma::Matrix::<f32>::from_value(
            cmma::MatrixIdent::Accumulator,
            side,
            side,
            side,
            cmma::MatrixLayout::Undefined,
            0.0,
        ));
    }

    for round in 0..(tile.depth + DEPTH - 1) / DEPTH {
        stage::<F>(
            &mut staged_a,
            a,
            rows,
            tile.first_row,
            round * DEPTH,
            tile.depth,
            tile_lines,
            units,
        );
        stage::<F>(
            &mut staged_b,
            b,
            columns,
            tile.first_column,
            round * DEPTH,
            tile.depth,
            tile_lines,
            units,
        );
        sync_cube();
        for step in 0..comptime![DEPTH / side] {
            #[unroll]
            for down in 0..2usize {
                let a_start = (own_row + down * side) * STRIDE + step * side;
                let left = operand::<F>(
                    &staged_a,
                    a_start,
                    side,
                    cmma::MatrixIdent::A,
                    cmma::MatrixLayout::RowMajor,
                );
                #[unroll]
                for across in 0..4usize {
                    let b_start = (own_column + across * side) * STRIDE + step * side;
                    let right = operand::<F>(
                        &staged_b,
                        b_start,
                        side,
                        cmma::MatrixIdent::B,
                        cmma::MatrixLayout::ColMajor,
                    );
                    let sum = sums.index(comptime![4 * down + across]);
                    cmma::execute(&left, &right, sum, sum);
                }
            }
        }
        sync_cube();
    }

    // Nothing says which unit holds which value of a fragment, so each goes out through shared memory.
    let start = own_plane * side * side;
    let end = unpacked.len();
    #[unroll]
    for fragment in 0..8usize {
        cmma::store(
            &mut unpacked[start..end],
            sums.index(fragment),
            comptime![side as u32],
            cmma::MatrixLayout::RowMajor,
        );
        sync_cube();
        for round in 0..comptime![side * side / plane] {
            let value = round * plane + UNIT_POS as usize % plane;
            let row = tile.first_row + own_row + fragment / 4 * side + value / side;
            let column = tile.first_column + own_column + fragment % 4 * side + value % side;
            if row < rows.count && column < columns.count {
                let at = tile.output_start + row * columns.count + column;
                let mut sum = unpacked[start + value];
                if tile.accumulates {
                    sum += f32::cast_from(output[at]);
                }
                output[at] = O::cast_from(sum);
            }
        }
        sync_cube();
    }
}
