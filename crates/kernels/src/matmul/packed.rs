//! The right operand of a product, copied into the order in which tiles read it.

use std::ops::Range;

use super::copy::Source;
use super::form::{Form, Single, Step, paired};
use super::tile::{self, Tiles};
use super::view::{Matrix, Target};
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
}

impl Packed {
    pub(crate) fn new(cpu: Cpu) -> Self {
        Self::in_form(cpu, Form::Exact)
    }

    pub(super) fn in_form(cpu: Cpu, form: Form) -> Self {
        Self {
            cpu,
            form,
            buffer: Vec::new(),
            start: 0,
            rows: 0,
            cols: 0,
        }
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
        let width = self.panel_width();
        let source = Source::of_right(matrix, self.form);
        let rows = source.low.rows;
        self.buffer
            .reserve_exact(rows * matrix.cols.next_multiple_of(width) + LANES);
        self.start = self.buffer.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
        self.rows = rows;
        self.cols = matrix.cols;
        let panels = &mut self.buffer.spare_capacity_mut()[self.start..];
        source.copy_to(self.cpu, panels, width);
    }

    /// `out = a · self[rows, cols]`, or `out +=` that. `cols` must start at a panel.
    pub(crate) fn multiply(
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
