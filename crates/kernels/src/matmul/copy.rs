//! Copies an operand into a buffer, row-major and in the form in which it is multiplied.

// Only x86-64 has an instruction for pairs of bf16, so elsewhere `paired!` leaves its body out.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use super::form::{Form, Pairs, paired};
use super::view::Matrix;
use crate::Cpu;
use crate::rows::Unwritten;
use crate::simd::{LANES, Vector, offsets, prefetch, vectorized};

/// A matrix of words. Only when paired does `high` count; it may be a row or a column shorter than `low`.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub low: Matrix<'a>,
    high: Matrix<'a>,
    form: Form,
}

impl<'a> Source<'a> {
    /// A right operand, whose rows are the inner dimension.
    pub(super) fn of_right(matrix: Matrix<'a>, form: Form) -> Self {
        let Matrix { rows, cols, .. } = matrix;
        let half = matrix.rows.div_ceil(2);
        match form {
            Form::Paired => Self {
                low: matrix.block(0..half, 0..cols),
                high: matrix.block(half..rows, 0..cols),
                form,
            },
            _ => Self {
                low: matrix,
                high: matrix,
                form,
            },
        }
    }

    pub(super) fn of_left(matrix: Matrix<'a>, form: Form) -> Self {
        let Self { low, high, .. } = Self::of_right(matrix.transposed(), form);
        Self {
            low: low.transposed(),
            high: high.transposed(),
            form,
        }
    }

    /// Writes each row at a multiple of `stride`, padded with zeros to whole vectors.
    pub(super) fn copy_to(self, cpu: Cpu, to: &mut [Unwritten], stride: usize) {
        let Self { low, high, form } = self;
        match form {
            Form::Exact => vectorized!(cpu, |V| copy(
                low,
                to,
                stride,
                #[inline(always)]
                |line, at| low.load::<V>(line, at)
            )),
            Form::Rounded => {
                vectorized!(cpu, |V| copy(
                    low,
                    to,
                    stride,
                    #[inline(always)]
                    |line, at| low.load::<V>(line, at).round_to_bf16()
                ))
            }
            Form::Paired => paired!(cpu, |V, P| copy(
                low,
                to,
                stride,
                #[inline(always)]
                |line, at| P::pair(
                    low.load(line, at),
                    if high.has(line, at) {
                        high.load(line, at)
                    } else {
                        V::zero()
                    }
                )
            )),
        }
    }

    /// A copy in `buffer`, whose rows a tile reads without cache conflicts.
    pub(super) fn straightened(self, cpu: Cpu, buffer: &mut Vec<f32>) -> Matrix<'_> {
        let Matrix { rows, cols, .. } = self.low;
        let stride = (self.low.cols.div_ceil(LANES) | 1) * LANES;
        if buffer.len() < rows * stride {
            buffer.resize(rows * stride, 0.0);
        }
        // SAFETY: the two types have one layout, and `copy_to` writes only initialized values.
        self.copy_to(
            cpu,
            unsafe { &mut *(std::ptr::from_mut(&mut buffer[..]) as *mut [Unwritten]) },
            stride,
        );
        Matrix::strided(buffer, rows, cols, stride)
    }
}

impl Matrix<'_> {
    /// The number of runs that are contiguous in memory, their length, and their stride.
    #[inline(always)]
    fn lines(self) -> (usize, usize, usize) {
        if self.is_row_major() {
            (self.rows, self.cols, self.row_stride)
        } else {
            (self.cols, self.rows, self.col_stride)
        }
    }

    #[inline(always)]
    fn has(self, line: usize, at: usize) -> bool {
        line < self.lines().0 && at < self.lines().1
    }

    #[inline(always)]
    fn load<V: Vector>(self, line: usize, at: usize) -> V {
        let (_, len, stride) = self.lines();
        // Lines are far apart, which the processor does not foresee.
        prefetch(
            self.values
                .as_ptr()
                .wrapping_add((line + LANES) * stride + at),
        );
        V::load(&self.values[line * stride + at..][..len - at])
    }
}

/// `load` gives the words from a place in one of the contiguous runs of a matrix shaped like `shape`.
#[inline(always)]
fn copy<V: Vector>(
    shape: Matrix,
    to: &mut [Unwritten],
    stride: usize,
    load: impl Fn(usize, usize) -> V,
) {
    if shape.is_row_major() {
        for row in 0..shape.rows {
            for at in offsets(shape.cols) {
                load(row, at).store(&mut to[row * stride + at..][..LANES]);
            }
        }
        return;
    }
    for col in offsets(shape.cols) {
        for row in offsets(shape.rows) {
            let rows = LANES.min(shape.rows - row);
            let cols = LANES.min(shape.cols - col);
            if (rows, cols) == (LANES, LANES) {
                // With constant sizes the block stays in registers.
                transpose_block(&load, (row, col), (LANES, LANES), to, stride);
            } else {
                transpose_block(&load, (row, col), (rows, cols), to, stride);
            }
        }
    }
}

#[inline(always)]
fn transpose_block<V: Vector>(
    load: &impl Fn(usize, usize) -> V,
    (row, col): (usize, usize),
    (rows, cols): (usize, usize),
    to: &mut [Unwritten],
    stride: usize,
) {
    let mut block = [V::zero(); LANES];
    for (j, column) in block.iter_mut().enumerate().take(cols) {
        *column = load(col + j, row);
    }
    let block = V::transpose(block);
    for (i, values) in block.iter().enumerate().take(rows) {
        values.store(&mut to[(row + i) * stride + col..][..LANES]);
    }
}
