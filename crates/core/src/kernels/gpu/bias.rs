//! Adding a vector to every row, and its backward pass, which sums the rows.

use burn::tensor::DType;
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, CUBE_UNITS, Gpu, full_cube, grid, grid_of_units, vector_size};
use crate::Result;

/// A cube sums this many adjacent columns of vectors, so that its reads are contiguous.
const COLUMNS: usize = 32;
/// The units that share one column, and take its rows in turn.
const ROW_LANES: usize = CUBE_UNITS / COLUMNS;
/// More rows than this are first summed in runs, or too few cubes would have work.
const MOST_ROWS_AT_ONCE: usize = if cfg!(test) { 50 } else { 1024 };

#[cube(launch)]
fn add_bias<F: Float, N: Size>(
    x: &mut [Vector<F, N>],
    bias: &[Vector<f32, N>],
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < x.len() {
        let sum = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]) + bias[ABSOLUTE_POS % bias.len()];
        x[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

/// Sums each run of `run_len` rows of `width` vectors into one row of `sums`.
#[cube(launch)]
fn sum_rows<F: Float, N: Size>(
    rows: &[Vector<F, N>],
    sums: &mut [Vector<f32, N>],
    width: usize,
    run_len: usize,
    accumulates: u32,
    #[define(F)] _dtype: ElemType,
) {
    let mut partial_sums = Shared::<[Vector<f32, N>]>::new_slice(CUBE_UNITS);
    let unit = UNIT_POS as usize;
    let cubes_across = (width + COLUMNS - 1) / COLUMNS;
    let run = CUBE_POS / cubes_across;
    let column = CUBE_POS % cubes_across * COLUMNS + unit % COLUMNS;
    let end = ((run + 1) * run_len).min(rows.len() / width);

    let mut sum = Vector::<f32, N>::new(0.0f32);
    if column < width {
        let mut row = run * run_len + unit / COLUMNS;
        while row < end {
            sum += Vector::cast_from(rows[row * width + column]);
            row += ROW_LANES;
        }
    }
    partial_sums[unit] = sum;
    sync_cube();

    let at = run * width + column;
    if unit < COLUMNS && column < width && at < sums.len() {
        #[unroll]
        for lane in 1..ROW_LANES {
            sum += partial_sums[lane * COLUMNS + unit];
        }
        if accumulates != 0 {
            sum += sums[at];
        }
        sums[at] = sum;
    }
}

impl Gpu {
    pub(super) fn add_bias(&self, x: Tensor<3>, bias: Tensor<1>) -> Result<Tensor<3>> {
        let shape = x.dims();
        let x = Buffer::writable(x)?;
        let vector = vector_size(shape[2]);
        let grid = grid_of_units(x.count() / vector);
        add_bias::launch(
            &self.client,
            grid,
            full_cube(),
            vector,
            x.arg(),
            Buffer::of(bias)?.arg(),
            x.elem(),
        );
        Ok(x.into_tensor(shape))
    }

    pub(super) fn sum_rows(&self, rows: Tensor<2>, sum: Option<Tensor<1>>) -> Result<Tensor<1>> {
        let [mut row_count, width] = rows.dims();
        let mut rows = Buffer::of(rows)?;
        while row_count > MOST_ROWS_AT_ONCE {
            let run_len = MOST_ROWS_AT_ONCE / 4;
            row_count = row_count.div_ceil(run_len);
            let run_sums = self.empty(row_count * width, DType::F32)?;
            self.sum_runs(&rows, &run_sums, width, run_len, false);
            rows = run_sums;
        }
        let accumulates = sum.is_some();
        let sum = match sum {
            Some(sum) => Buffer::writable(sum)?,
            None => self.empty(width, DType::F32)?,
        };
        self.sum_runs(&rows, &sum, width, row_count, accumulates);
        Ok(sum.into_flat())
    }

    fn sum_runs(
        &self,
        rows: &Buffer,
        sums: &Buffer,
        width: usize,
        run_len: usize,
        accumulates: bool,
    ) {
        let vector = vector_size(width);
        let runs = sums.count() / width;
        sum_rows::launch(
            &self.client,
            grid(runs * (width / vector).div_ceil(COLUMNS)),
            full_cube(),
            vector,
            rows.arg(),
            sums.arg(),
            width / vector,
            run_len,
            accumulates.into(),
            rows.elem(),
        );
    }
}
