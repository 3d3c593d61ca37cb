//! Strided views of the operands and the result of a product.

use std::marker::PhantomData;
use std::ops::Range;

use crate::rows::{Unwritten, spans};

/// A borrowed matrix, row-major or transposed.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T = f32> {
    /// Starts at the first element and reaches at least the last.
    pub(super) values: &'a [T],
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) row_stride: usize,
    pub(super) col_stride: usize,
}

fn extent(rows: usize, cols: usize, row_stride: usize) -> usize {
    if rows == 0 || cols == 0 {
        0
    } else {
        (rows - 1).strict_mul(row_stride).strict_add(cols)
    }
}

impl<'a, T: Copy> Matrix<'a, T> {
    /// A row-major matrix.
    pub fn new(values: &'a [T], rows: usize, cols: usize) -> Self {
        assert_eq!(values.len(), rows * cols, "not a {rows} by {cols} matrix");
        Self::strided(values, rows, cols, cols)
    }

    pub(crate) fn strided(values: &'a [T], rows: usize, cols: usize, row_stride: usize) -> Self {
        assert!(extent(rows, cols, row_stride) <= values.len());
        Self {
            values,
            rows,
            cols,
            row_stride,
            col_stride: 1,
        }
    }

    /// The same values with rows and columns exchanged.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
            ..self
        }
    }

    pub(crate) fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let values = self
            .values
            .get(rows.start * self.row_stride + cols.start * self.col_stride..)
            .unwrap_or_default();
        Self {
            values,
            rows: rows.len(),
            cols: cols.len(),
            ..self
        }
    }

    pub(crate) fn cols(self) -> usize {
        self.cols
    }

    pub(super) fn is_row_major(self) -> bool {
        self.col_stride == 1
    }
}

/// An operand of a product, in either type that it can be stored in.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// Floats.
    F32(Matrix<'a>),
    /// The bits of bf16 values, which are widened as they are packed.
    Bf16(Matrix<'a, u16>),
}

impl<'a> From<Matrix<'a>> for Operand<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::F32(matrix)
    }
}

impl<'a> From<Matrix<'a, u16>> for Operand<'a> {
    fn from(matrix: Matrix<'a, u16>) -> Self {
        Self::Bf16(matrix)
    }
}

impl Operand<'_> {
    pub(super) fn shape(self) -> [usize; 2] {
        match self {
            Self::F32(matrix) => [matrix.rows, matrix.cols],
            Self::Bf16(matrix) => [matrix.rows, matrix.cols],
        }
    }

    pub(super) fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        match self {
            Self::F32(matrix) => Self::F32(matrix.block(rows, cols)),
            Self::Bf16(matrix) => Self::Bf16(matrix.block(rows, cols)),
        }
    }
}

/// Exclusive access to a block of a row-major matrix. Blocks side by side interleave in memory, so no slice can say it.
pub(crate) struct Target<'a> {
    pub(super) start: *mut f32,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) row_stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a target is the only way to its elements, like a mutable slice.
unsafe impl Send for Target<'_> {}

impl<'a> Target<'a> {
    pub(crate) fn new(values: &'a mut [f32], rows: usize, cols: usize, row_stride: usize) -> Self {
        assert!(cols <= row_stride && extent(rows, cols, row_stride) <= values.len());
        Self {
            start: values.as_mut_ptr(),
            rows,
            cols,
            row_stride,
            borrow: PhantomData,
        }
    }

    /// A target that must be overwritten before anything is added to it.
    pub(crate) fn unwritten(values: &'a mut [Unwritten], rows: usize, cols: usize) -> Self {
        assert_eq!(values.len(), rows.strict_mul(cols));
        Self {
            start: values.as_mut_ptr().cast(),
            rows,
            cols,
            row_stride: cols,
            borrow: PhantomData,
        }
    }

    pub(crate) fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> Target<'_> {
        self.aliased_block(rows, cols)
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, row: usize, col: usize, value: f32) {
        assert!(row < self.rows && col < self.cols);
        // SAFETY: the place is within the block, which this target alone can reach.
        unsafe { self.start.add(row * self.row_stride + col).write(value) };
    }

    /// Cuts the target into blocks, row by row, each with its first row and column.
    pub(crate) fn into_grid(self, rows: usize, cols: usize) -> Vec<(usize, usize, Self)> {
        spans(self.rows, rows)
            .flat_map(|rows| spans(self.cols, cols).map(move |cols| (rows.clone(), cols)))
            .map(|(rows, cols)| (rows.start, cols.start, self.aliased_block(rows, cols)))
            .collect()
    }

    /// Callers keep the result from overlapping any target in use.
    fn aliased_block(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let start = self
            .start
            .wrapping_add(rows.start * self.row_stride + cols.start);
        Self {
            start,
            rows: rows.len(),
            cols: cols.len(),
            ..*self
        }
    }
}
