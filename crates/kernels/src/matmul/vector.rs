//! One row times a matrix, as in generation. Each weight is used once, so packing it would only read it twice.

use rayon::prelude::*;

use super::view::Matrix;
use crate::Cpu;
use crate::simd::{Vector, offsets, prefetch, vectorized};

/// Weights below which a second thread does not pay.
const TASK_VALUES: usize = 32 << 10;
/// Columns that are summed side by side.
const STREAMS: usize = 4;

/// `sum += row · b`; with `ROUNDS`, of the values as bf16.
pub(super) fn add_product<const ROUNDS: bool>(cpu: Cpu, row: &[f32], b: Matrix, sum: &mut [f32]) {
    let tasks = rayon::current_num_threads()
        .min(b.rows * b.cols / TASK_VALUES)
        .max(1);
    let width = b.cols.div_ceil(tasks).next_multiple_of(16);
    sum.par_chunks_mut(width)
        .enumerate()
        .for_each(|(task, sum)| {
            let b = b.block(0..b.rows, task * width..task * width + sum.len());
            add_row_product::<ROUNDS>(cpu, row, b, sum);
        });
}

/// [`add_product`] on this thread alone.
pub(crate) fn add_row_product<const ROUNDS: bool>(
    cpu: Cpu,
    row: &[f32],
    b: Matrix,
    sum: &mut [f32],
) {
    vectorized!(cpu, |V| if b.is_row_major() {
        by_rows::<V, ROUNDS>(row, b, sum)
    } else {
        by_columns::<V, ROUNDS>(row, b, sum)
    });
}

#[inline(always)]
fn taken<V: Vector, const ROUNDS: bool>(x: V) -> V {
    if ROUNDS { x.round_to_bf16() } else { x }
}

#[inline(always)]
fn by_rows<V: Vector, const ROUNDS: bool>(row: &[f32], b: Matrix, sum: &mut [f32]) {
    for (index, &factor) in row.iter().enumerate() {
        let factor = taken::<V, ROUNDS>(V::splat(factor));
        let weights = &b.values[index * b.row_stride..][..sum.len()];
        for at in offsets(sum.len()) {
            factor
                .mul_add(
                    taken::<V, ROUNDS>(V::load(&weights[at..])),
                    V::load(&sum[at..]),
                )
                .store(&mut sum[at..]);
        }
    }
}

#[inline(always)]
fn by_columns<V: Vector, const ROUNDS: bool>(row: &[f32], b: Matrix, sum: &mut [f32]) {
    for (group, sum) in sum.chunks_mut(STREAMS).enumerate() {
        let columns: [_; STREAMS] = std::array::from_fn(|j| {
            &b.values[(group * STREAMS + j.min(sum.len() - 1)) * b.col_stride..][..row.len()]
        });
        let mut sums = [V::zero(); STREAMS];
        for at in offsets(row.len()) {
            let x = taken::<V, ROUNDS>(V::load(&row[at..]));
            for (sum, column) in sums.iter_mut().zip(columns) {
                prefetch(column.as_ptr().wrapping_add(at + STREAMS * b.col_stride));
                *sum = x.mul_add(taken::<V, ROUNDS>(V::load(&column[at..])), *sum);
            }
        }
        for (sum, lanes) in sum.iter_mut().zip(sums) {
            *sum += lanes.sum();
        }
    }
}
