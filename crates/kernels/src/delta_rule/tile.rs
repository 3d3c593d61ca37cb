//! The small matrices of one chunk, which stay in the cache.

use std::ops::{Index, IndexMut};

use crate::simd::{Vector, offsets, vectorized};
use crate::{Cpu, Matrix};

/// An owned, row-major matrix.
#[derive(Clone)]
pub(super) struct Tile {
    cpu: Cpu,
    pub values: Vec<f32>,
    cols: usize,
}

impl Tile {
    pub(super) fn new(cpu: Cpu, values: Vec<f32>, cols: usize) -> Self {
        Self { cpu, values, cols }
    }

    pub(super) fn zeros(cpu: Cpu, rows: usize, cols: usize) -> Self {
        Self::new(cpu, vec![0.0; rows * cols], cols)
    }

    pub(super) fn product(cpu: Cpu, a: Matrix, b: Matrix) -> Self {
        Self::new(cpu, cpu.products(false).matmul(a, b), b.cols())
    }

    pub(super) fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    pub(super) fn view(&self) -> Matrix<'_> {
        Matrix::new(&self.values, self.rows(), self.cols)
    }

    pub(super) fn transposed(&self) -> Matrix<'_> {
        self.view().transposed()
    }

    /// `self + a · b`.
    pub(super) fn plus_product(mut self, a: Matrix, b: Matrix) -> Self {
        self.cpu.products(false).matmul_add(a, b, &mut self.values);
        self
    }

    /// Combines each value with the one at its place in `other`.
    pub(super) fn zip_with(mut self, other: &Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        assert_eq!(self.values.len(), other.values.len());
        for (value, &other) in self.values.iter_mut().zip(&other.values) {
            *value = combine(*value, other);
        }
        self
    }

    /// Multiplies each row by the factor for its number.
    pub(super) fn scale_rows(mut self, factor_of: impl Fn(usize) -> f32) -> Self {
        let cols = self.cols;
        let values = &mut self.values;
        vectorized!(
            self.cpu,
            |V| for (number, row) in values.chunks_exact_mut(cols).enumerate() {
                let factor = V::splat(factor_of(number));
                for at in offsets(cols) {
                    (V::load(&row[at..]) * factor).store(&mut row[at..]);
                }
            }
        );
        self
    }

    /// The dot product of each row with the same row of `other`.
    pub(super) fn row_dots(&self, other: &Self) -> Vec<f32> {
        let mut dots = vec![0.0; self.rows()];
        vectorized!(
            self.cpu,
            |V| for (number, dot) in dots.iter_mut().enumerate() {
                let mut sum = V::zero();
                for at in offsets(self.cols) {
                    sum = V::load(&self[number][at..]).mul_add(V::load(&other[number][at..]), sum);
                }
                *dot = sum.sum();
            }
        );
        dots
    }

    /// Zeroes the diagonal and all above it.
    pub(super) fn below_diagonal(mut self) -> Self {
        for row in 0..self.rows() {
            self[row][row..].fill(0.0);
        }
        self
    }
}

impl Index<usize> for Tile {
    type Output = [f32];

    #[inline(always)]
    fn index(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }
}

impl IndexMut<usize> for Tile {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.cols..][..self.cols]
    }
}
