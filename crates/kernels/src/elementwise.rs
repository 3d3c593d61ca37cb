//! Sums and biases.

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{TASK_VALUES, for_rows, map_vectors};
use crate::simd::{Vector, offsets, vectorized};

#[inline(always)]
pub(crate) fn add_row<V: Vector>(sum: &mut [f32], addend: &[f32]) {
    for at in offsets(sum.len()) {
        (V::load(&sum[at..]) + V::load(&addend[at..])).store(&mut sum[at..]);
    }
}

impl Cpu {
    /// `a + b`.
    pub fn add(self, a: &[f32], b: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; a, b| a + b)
    }

    /// `sum += addend`.
    pub fn add_assign(self, sum: &mut [f32], addend: &[f32]) {
        assert_eq!(sum.len(), addend.len());
        for_rows(sum, 1, |range, sum| {
            vectorized!(self, |V| add_row::<V>(sum, &addend[range.clone()]))
        });
    }

    /// Adds `bias` to every row.
    pub fn add_to_rows(self, rows: &mut [f32], bias: &[f32]) {
        for_rows(rows, bias.len(), |_, rows| {
            vectorized!(self, |V| for row in rows.chunks_exact_mut(bias.len()) {
                add_row::<V>(row, bias);
            })
        });
    }

    /// The sum of all rows of `width` values.
    pub fn sum_rows(self, rows: &[f32], width: usize) -> Vec<f32> {
        let per_task = (TASK_VALUES / width).max(32) * width;
        let partial_sums: Vec<_> = rows
            .par_chunks(per_task)
            .map(|rows| self.sum_in_order(rows.chunks(width), width))
            .collect();
        self.sum_in_order(partial_sums.iter().map(Vec::as_slice), width)
    }

    pub(crate) fn sum_in_order<'a>(
        self,
        rows: impl Iterator<Item = &'a [f32]>,
        width: usize,
    ) -> Vec<f32> {
        let mut sum = vec![0.0; width];
        for row in rows {
            vectorized!(self, |V| add_row::<V>(&mut sum, row));
        }
        sum
    }

    /// [`Cpu::sum_of_squares`] of each slice. Short slices are shared out among the threads too.
    pub fn sums_of_squares(self, slices: &[&[f32]]) -> Vec<f64> {
        let sums = slices.par_iter().map(|values| self.sum_of_squares(values));
        sums.collect()
    }

    /// The sum of squares, in a fixed order and mostly in double precision.
    pub fn sum_of_squares(self, values: &[f32]) -> f64 {
        let task = |values: &[f32]| {
            vectorized!(self, |V| {
                let mut total = 0.0;
                for short_run in values.chunks(1024) {
                    let mut sum = V::zero();
                    for at in offsets(short_run.len()) {
                        let x = V::load(&short_run[at..]);
                        sum = x.mul_add(x, sum);
                    }
                    total += f64::from(sum.sum());
                }
                total
            })
        };
        values
            .par_chunks(TASK_VALUES)
            .map(task)
            .collect::<Vec<f64>>()
            .iter()
            .sum()
    }
}
