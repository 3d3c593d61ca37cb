//! Copies an operand into a buffer, row-major and in the form in which it is multiplied.

// Only x86-64 has an instruction for pairs of bf16, so elsewhere `paired!` leaves its body out.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use super::form::{Form, Pairs, paired};
use super::view::Matrix;
use crate::Cpu;
use crate::rows::{Unwritten, spans};
use crate::simd::{LANES, Vector, offsets, prefetch, vectorized};

/// The rows that are copied into each panel before the next panel has its turn. Memory is then read in a few runs from
/// start to end, which the processor foresees.
const BAND: usize = 8;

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

    /// Writes one row-major panel of `width` columns after the other, with rows padded with zeros to whole vectors.
    pub(super) fn copy_to(self, cpu: Cpu, to: &mut [Unwritten], width: usize) {
        let Self { low, high, form } = self;
        match form {
            Form::Exact => vectorized!(cpu, |V| self.copy(
                to,
                width,
                #[inline(always)]
                |line, at| low.load::<V>(line, at)
            )),
            Form::Rounded => {
                vectorized!(cpu, |V| self.copy(
                    to,
                    width,
                    #[inline(always)]
                    |line, at| low.load::<V>(line, at).round_to_bf16()
                ))
            }
            Form::Paired => paired!(cpu, |V, P| self.copy(
                to,
                width,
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

    /// [`Self::copy_to`], where `load` gives the words from a place in one of the contiguous runs.
    #[inline(always)]
    fn copy<V: Vector>(self, to: &mut [Unwritten], width: usize, load: impl Fn(usize, usize) -> V) {
        let Matrix { rows, cols, .. } = self.low;
        let panel_len = rows * width;
        if self.low.is_row_major() {
            for band in spans(rows, BAND) {
                let mut panel_start = 0;
                for panel in spans(cols, width) {
                    let to = &mut to[panel_start + band.start * width..][..band.len() * width];
                    let is_one_vector = width == LANES && panel.len() == LANES;
                    if is_one_vector && self.form == Form::Exact {
                        self.low.copy_vectors::<V>(band.start, panel.start, to);
                    } else {
                        for (row, to) in band.clone().zip(to.chunks_exact_mut(width)) {
                            for at in offsets(panel.len()) {
                                load(row, panel.start + at).store(&mut to[at..][..LANES]);
                            }
                        }
                    }
                    panel_start += panel_len;
                }
            }
            return;
        }

        for col in offsets(cols) {
            let column_start = col / width * panel_len + col % width;
            for row in offsets(rows) {
                let to = &mut to[column_start + row * width..];
                let size = (LANES.min(rows - row), LANES.min(cols - col));
                if size != (LANES, LANES) {
                    transpose_block(&load, (row, col), size, to, width);
                } else if self.form == Form::Exact {
                    let stride = self.low.col_stride;
                    V::copy_transposed(&self.low.values[col * stride + row..], stride, to, width);
                } else {
                    // With constant sizes the block stays in registers.
                    transpose_block(&load, (row, col), (LANES, LANES), to, width);
                }
            }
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

    /// Fills `to` with the vector at `col` of each row from `first_row` on. This is most of the copying for narrow tiles.
    #[inline(always)]
    fn copy_vectors<V: Vector>(self, first_row: usize, col: usize, to: &mut [Unwritten]) {
        let mut start = first_row * self.row_stride + col;
        for to in to.as_chunks_mut::<LANES>().0 {
            let from = &self.values[start..start + LANES];
            prefetch(from.as_ptr().wrapping_add(BAND * self.row_stride));
            V::load(from).store(to);
            start += self.row_stride;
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

/// Copies the block at `(row, col)` of a transposed matrix to the start of `to`, whose rows are `stride` apart.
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
        values.store(&mut to[i * stride..][..LANES]);
    }
}
