//! The right operand of a product, copied into the order in which tiles read it.

use std::ops::Range;

use super::tile::{self, Tile};
use super::{Matrix, Target, spans};
use crate::Cpu;
use crate::rows::Unwritten;
use crate::simd::{LANES, Vector, offsets, vectorized};

/// A matrix as panels one tile wide, each row-major, aligned to a cache line and padded to whole vectors.
pub(crate) struct Packed {
    cpu: Cpu,
    /// Used for its capacity alone.
    buffer: Vec<f32>,
    start: usize,
    rows: usize,
    cols: usize,
}

impl Packed {
    pub(crate) fn new(cpu: Cpu) -> Self {
        Self { cpu, buffer: Vec::new(), start: 0, rows: 0, cols: 0 }
    }

    pub(crate) fn of(cpu: Cpu, matrix: Matrix) -> Self {
        let mut packed = Self::new(cpu);
        packed.fill(matrix);
        packed
    }

    /// Columns per panel.
    pub(crate) fn panel_width(&self) -> usize {
        vectorized!(self.cpu, |V| V::TILE_VECTORS * LANES)
    }

    pub(crate) fn fill(&mut self, matrix: Matrix) {
        let (cpu, width) = (self.cpu, self.panel_width());
        self.buffer.reserve_exact(matrix.rows * matrix.cols.next_multiple_of(width) + LANES);
        self.start = self.buffer.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
        (self.rows, self.cols) = (matrix.rows, matrix.cols);
        let panels = self.buffer.spare_capacity_mut()[self.start..].chunks_mut(matrix.rows * width);
        for (cols, panel) in spans(matrix.cols, width).zip(panels) {
            vectorized!(cpu, |V| copy::<V>(matrix.block(0..matrix.rows, cols.clone()), panel, width));
        }
    }

    /// `out = a · self[rows, cols]`, or `out +=` that. `cols` must start at a panel.
    pub(crate) fn multiply(&self, a: Matrix, rows: Range<usize>, cols: Range<usize>, out: Target, accumulate: bool) {
        let width = self.panel_width();
        assert!(rows.end <= self.rows && cols.end <= self.cols && cols.start.is_multiple_of(width));
        assert!(a.cols == rows.len() && a.rows == out.rows && out.cols == cols.len());
        vectorized!(self.cpu, |V| for row in (0..a.rows).step_by(tile::ROWS) {
            for col in (0..out.cols).step_by(width) {
                let panel = self.start + (cols.start + col) * self.rows + rows.start * width;
                let tile = Tile {
                    depth: a.cols,
                    a: a.values.as_ptr().wrapping_add(row * a.row_stride),
                    a_strides: (a.row_stride, a.col_stride),
                    b: self.buffer.as_ptr().wrapping_add(panel),
                    out: out.start.wrapping_add(row * out.row_stride + col),
                    out_stride: out.row_stride,
                    cols: width.min(out.cols - col),
                    accumulate,
                };
                // SAFETY: the assertions keep the tile within `a` and `out`, and within what `fill` wrote.
                unsafe { tile.run::<V>(tile::ROWS.min(a.rows - row)) };
            }
        })
    }
}

/// Copies a transposed matrix into `buffer` as a row-major one, whose rows a tile reads without cache conflicts.
pub(super) fn straighten<'a>(cpu: Cpu, matrix: Matrix, buffer: &'a mut Vec<f32>) -> Matrix<'a> {
    let stride = matrix.cols.next_multiple_of(LANES);
    buffer.clear();
    buffer.reserve_exact(matrix.rows * stride);
    vectorized!(cpu, |V| copy::<V>(matrix, buffer.spare_capacity_mut(), stride));
    // SAFETY: `copy` wrote `stride` values for each row.
    unsafe { buffer.set_len(matrix.rows * stride) };
    Matrix::strided(buffer, matrix.rows, matrix.cols, stride)
}

/// Writes each row of `from` at a multiple of `stride`, padded with zeros to whole vectors.
#[inline(always)]
fn copy<V: Vector>(from: Matrix, to: &mut [Unwritten], stride: usize) {
    if from.is_row_major() {
        for row in 0..from.rows {
            let values = &from.values[row * from.row_stride..][..from.cols];
            for at in offsets(from.cols) {
                V::load(&values[at..]).store(&mut to[row * stride + at..][..LANES]);
            }
        }
        return;
    }
    for col in offsets(from.cols) {
        for row in offsets(from.rows) {
            let (rows, cols) = (LANES.min(from.rows - row), LANES.min(from.cols - col));
            if (rows, cols) == (LANES, LANES) {
                // With constant sizes the block stays in registers.
                transpose_block::<V>(from, (row, col), (LANES, LANES), to, stride);
            } else {
                transpose_block::<V>(from, (row, col), (rows, cols), to, stride);
            }
        }
    }
}

#[inline(always)]
fn transpose_block<V: Vector>(
    from: Matrix,
    (row, col): (usize, usize),
    (rows, cols): (usize, usize),
    to: &mut [Unwritten],
    stride: usize,
) {
    let mut block = [V::zero(); LANES];
    for (j, column) in block.iter_mut().enumerate().take(cols) {
        *column = V::load(&from.values[(col + j) * from.col_stride + row..][..rows]);
    }
    let block = V::transpose(block);
    for (i, values) in block.iter().enumerate().take(rows) {
        values.store(&mut to[(row + i) * stride + col..][..LANES]);
    }
}
