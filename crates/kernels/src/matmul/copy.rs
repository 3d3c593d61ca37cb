//! Copies an operand into a buffer, row-major and in the form in which it is multiplied.

// Only x86-64 has an instruction for pairs of bf16, so elsewhere `paired!` leaves its body out.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use super::form::{Form, Pairs, paired};
use super::view::Matrix;
use super::words::{Element, Words};
use crate::Cpu;
use crate::rows::{Unwritten, spans};
use crate::simd::{LANES, Vector, offsets, vectorized};

/// The rows that are copied into each panel before the next panel has its turn. Memory is then read in a few runs from
/// start to end, which the processor foresees.
const BAND: usize = 8;

/// An operand, seen as the matrix of words that it becomes.
#[derive(Clone, Copy)]
pub(super) struct Source<'a, T> {
    matrix: Matrix<'a, T>,
    form: Form,
    /// Whether the rows are the product's inner dimension, and not the columns.
    is_right: bool,
}

impl<'a, T: Element> Source<'a, T> {
    pub(super) fn of_right(matrix: Matrix<'a, T>, form: Form) -> Self {
        Self {
            matrix,
            form,
            is_right: true,
        }
    }

    pub(super) fn of_left(matrix: Matrix<'a, T>, form: Form) -> Self {
        Self {
            matrix,
            form,
            is_right: false,
        }
    }

    /// The rows and columns of words.
    pub(super) fn shape(self) -> [usize; 2] {
        let Matrix { rows, cols, .. } = self.matrix;
        match self.is_right {
            true => [self.form.words(rows), cols],
            false => [rows, self.form.words(cols)],
        }
    }

    /// Writes one row-major panel of `width` columns after the other, with rows padded with zeros to whole vectors.
    #[allow(
        clippy::redundant_closure,
        reason = "a function is called through a shim, which may be compiled without the instruction set"
    )]
    pub(super) fn copy_to(self, cpu: Cpu, to: &mut [Unwritten], width: usize) {
        let matrix = self.matrix;
        let pairs_lines = self.is_right == matrix.is_row_major();
        match self.form {
            Form::Rounded if !T::IS_BF16 => vectorized!(cpu, |V| self.copy::<V, 1, 1>(
                to,
                width,
                #[inline(always)]
                |values, _| values.round_to_bf16()
            )),
            Form::Exact | Form::Rounded => vectorized!(cpu, |V| self.copy::<V, 1, 1>(
                to,
                width,
                #[inline(always)]
                |values, _| values
            )),
            Form::Paired if pairs_lines => paired!(cpu, |V, P| self.copy::<V, 2, 1>(
                to,
                width,
                #[inline(always)]
                |low, high| P::pair_lanes(low, high)
            )),
            Form::Paired => paired!(cpu, |V, P| self.copy::<V, 1, 2>(
                to,
                width,
                #[inline(always)]
                |first, second| P::pair_neighbours(first, second)
            )),
        }
    }

    /// [`Self::copy_to`], with the constants and the function that [`Words`] takes.
    #[inline(always)]
    fn copy<V: Vector, const LINES: usize, const VALUES: usize>(
        self,
        to: &mut [Unwritten],
        width: usize,
        encode: impl Fn(V, V) -> V,
    ) {
        let words = Words::<T, V, _, LINES, VALUES>::new(self.matrix, encode);
        let [rows, cols] = self.shape();
        let panel_len = rows * width;
        if self.matrix.is_row_major() {
            for band in spans(rows, BAND) {
                let mut panel_start = 0;
                for panel in spans(cols, width) {
                    let to = &mut to[panel_start + band.start * width..][..band.len() * width];
                    words.copy_lines(band.clone(), panel, to, width);
                    panel_start += panel_len;
                }
            }
            return;
        }

        let unchanged_values =
            T::as_floats(self.matrix.values).filter(|_| self.form == Form::Exact);
        for col in offsets(cols) {
            let column_start = col / width * panel_len + col % width;
            for row in offsets(rows) {
                let to = &mut to[column_start + row * width..];
                let is_whole = row + LANES <= rows && col + LANES <= cols;
                match unchanged_values {
                    Some(values) if is_whole => {
                        let stride = self.matrix.col_stride;
                        V::copy_transposed(&values[col * stride + row..], stride, to, width);
                    }
                    _ => words.copy_transposed(col, row, to, width),
                }
            }
        }
    }

    /// A copy in `buffer`, whose rows a tile reads without cache conflicts.
    pub(super) fn straightened(self, cpu: Cpu, buffer: &mut Vec<f32>) -> Matrix<'_> {
        let [rows, cols] = self.shape();
        let stride = (cols.div_ceil(LANES) | 1) * LANES;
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
