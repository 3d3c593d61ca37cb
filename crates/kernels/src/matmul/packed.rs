//! The right operand of a product, copied into the order in which tiles read it.

use std::ops::Range;

use super::copy::Source;
use super::form::{Form, Single, Step, paired};
use super::tile::{self, Tiles};
use super::view::{Matrix, Target};
use super::words::Element;
use crate::Cpu;
use crate::rows::spans;
use crate::simd::{LANES, Vector, vectorized};

/// A matrix as panels one tile wide, each row-major, aligned to a cache line and padded to whole vectors.
pub(crate) struct Packed {
    cpu: Cpu,
    form: Form,
    /// Used for its capacity alone.
    buffer: Vec<f32>,
    start: usize,
    rows: usize,
    cols: usize,
    /// Room for a left operand that has to change its form.
    left_words: Vec<f32>,
}

impl Packed {
    pub(crate) fn new(cpu: Cpu, form: Form) -> Self {
        Self {
            cpu,
            form,
            buffer: Vec::new(),
            start: 0,
            rows: 0,
            cols: 0,
            left_words: Vec::new(),
        }
    }

    pub(crate) fn of(cpu: Cpu, form: Form, matrix: Matrix) -> Self {
        let mut packed = Self::new(cpu, form);
        packed.fill(matrix);
        packed
    }

    /// Columns per panel.
    pub(crate) fn panel_width(&self) -> usize {
        vectorized!(self.cpu, |V| V::TILE_VECTORS * LANES)
    }

    pub(crate) fn fill<T: Element>(&mut self, matrix: Matrix<T>) {
        let width = self.panel_width();
        let source = Source::of_right(matrix, self.form);
        let [rows, _] = source.shape();
        self.buffer
            .reserve_exact(rows * matrix.cols.next_multiple_of(width) + LANES);
        self.start = self.buffer.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
        self.rows = rows;
        self.cols = matrix.cols;
        let panels = &mut self.buffer.spare_capacity_mut()[self.start..];
        source.copy_to(self.cpu, panels, width);
    }

    /// `out = a · self[rows, cols]`, or `out +=` that. `cols` must start at a panel.
    ///
    /// When values are paired, `rows` must start at a pair. If it ends within one, the row after it must be finite.
    pub(crate) fn multiply(
        &mut self,
        a: Matrix,
        rows: Range<usize>,
        cols: Range<usize>,
        out: Target,
        accumulate: bool,
    ) {
        let form = self.form;
        if form == Form::Exact {
            return self.multiply_words(a, rows, cols, out, accumulate);
        }

        assert!(rows.start.is_multiple_of(form.values_per_word()) && a.cols == rows.len());
        let mut buffer = std::mem::take(&mut self.left_words);
        let left = if a.is_row_major() {
            Source::of_left(a, form).straightened(self.cpu, &mut buffer)
        } else {
            // A tile can read the words in the order in which the values are stored, which saves transposing them.
            let stored = Source::of_right(a.transposed(), form);
            stored.straightened(self.cpu, &mut buffer).transposed()
        };
        let rows = form.words(rows.start)..form.words(rows.end);
        self.multiply_words(left, rows, cols, out, accumulate);
        self.left_words = buffer;
    }

    /// [`Self::multiply`], where `a` already has this form, and `rows` counts words.
    pub(super) fn multiply_words(
        &self,
        a: Matrix,
        rows: Range<usize>,
        cols: Range<usize>,
        out: Target,
        accumulate: bool,
    ) {
        match self.form {
            Form::Exact | Form::Rounded => {
                vectorized!(self.cpu, |V| self
                    .tiles::<V, Single>(a, rows, cols, out, accumulate))
            }
            Form::Paired => paired!(self.cpu, |V, P| self
                .tiles::<V, P>(a, rows, cols, out, accumulate)),
        }
    }

    #[inline(always)]
    fn tiles<V: Vector, S: Step<V>>(
        &self,
        a: Matrix,
        rows: Range<usize>,
        cols: Range<usize>,
        out: Target,
        accumulate: bool,
    ) {
        let width = V::TILE_VECTORS * LANES;
        assert!(rows.end <= self.rows && cols.end <= self.cols && cols.start.is_multiple_of(width));
        assert!(a.cols == rows.len() && a.rows == out.rows && out.cols == cols.len());
        for group in spans(a.rows, tile::rows_per_turn(V::TILE_VECTORS)) {
            for col in (0..out.cols).step_by(width) {
                let row = group.start;
                let panel = self.start + (cols.start + col) * self.rows + rows.start * width;
                let tiles = Tiles {
                    depth: a.cols,
                    a: a.values.as_ptr().wrapping_add(row * a.row_stride),
                    a_strides: (a.row_stride, a.col_stride),
                    b: self.buffer.as_ptr().wrapping_add(panel),
                    out: out.start.wrapping_add(row * out.row_stride + col),
                    out_stride: out.row_stride,
                    cols: width.min(out.cols - col),
                    accumulate,
                };
                // SAFETY: the assertions keep the tiles within `a` and `out`, and within what `fill` wrote.
                unsafe { tiles.run::<V, S>(group.len()) };
            }
        }
    }
}
