//! Looking up rows of a table, and adding gradients back into them.

use burn::tensor::{DType, Int};
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid_of_units, vector_size};
use crate::Result;
use crate::kernels::spec::{Embedded, IdCheck, TableRows};

/// The backward pass divides the table's rows among at most this many units for each column.
const MOST_BUCKETS: usize = 128;
/// Every bucket reads all ids, so it should have about this many tokens of its own.
const TOKENS_PER_BUCKET: usize = if cfg!(test) { 16 } else { 256 };

/// Ids are read as unsigned, so a negative one, or one before `first_row`, wraps around to beyond the table.
#[cube(launch)]
fn embedding_forward<F: Float, N: Size>(
    table: &[Vector<F, N>],
    ids: &[u32],
    output: &mut [Vector<f32, N>],
    out_of_range: &mut [f32],
    width: usize,
    first_row: u32,
    total_rows: u32,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < output.len() {
        let id = ids[ABSOLUTE_POS / width];
        let row = (id - first_row) as usize;
        let mut values = Vector::<f32, N>::new(0.0f32);
        if row < table.len() / width {
            values = Vector::cast_from(table[row * width + ABSOLUTE_POS % width]);
        }
        output[ABSOLUTE_POS] = values;
        if id >= total_rows {
            out_of_range[0] = 1.0f32;
        }
    }
}

/// Each unit owns one column of the rows in one bucket, and goes through all tokens in order. So no two units write one
/// value, and the order of each sum is fixed, without atomics or a sort.
#[cube(launch)]
fn embedding_backward<N: Size>(
    ids: &[u32],
    grad_output: &[Vector<f32, N>],
    grad_table: &mut [Vector<f32, N>],
    width: usize,
    first_row: u32,
    buckets: usize,
) {
    let bucket = ABSOLUTE_POS / width;
    let column = ABSOLUTE_POS % width;
    let held_rows = grad_table.len() / width;
    if bucket < buckets {
        for token in 0..ids.len() {
            let row = (ids[token] - first_row) as usize;
            if row < held_rows && row & (buckets - 1) == bucket {
                grad_table[row * width + column] += grad_output[token * width + column];
            }
        }
    }
}

impl Gpu {
    pub(super) fn embedding(
        &self,
        rows: &TableRows,
        table: Tensor<1>,
        ids: Tensor<1, Int>,
    ) -> Result<Embedded> {
        let table = Buffer::of(table)?;
        let ids = Buffer::of_ints(ids)?;
        let output = self.empty(ids.count() * rows.width, DType::F32)?;
        let out_of_range = self.zeros(1)?;
        let vector = vector_size(rows.width);
        embedding_forward::launch(
            &self.client,
            grid_of_units(output.count() / vector),
            full_cube(),
            vector,
            table.arg(),
            ids.arg(),
            output.arg(),
            out_of_range.arg(),
            rows.width / vector,
            rows.held.start as u32,
            rows.total.min(1 << 31) as u32,
            table.elem(),
        );
        Ok(Embedded {
            rows: output.into_tensor([ids.count(), rows.width]),
            ids: IdCheck::OnDevice(out_of_range.into_flat()),
        })
    }

    pub(super) fn embedding_backward(
        &self,
        rows: &TableRows,
        ids: Tensor<1, Int>,
        grad_output: Tensor<2>,
        sum: Option<Tensor<1>>,
    ) -> Result<Tensor<1>> {
        let ids = Buffer::of_ints(ids)?;
        let grad_table = match sum {
            Some(sum) => Buffer::writable(sum)?,
            None => self.zeros(rows.held.len() * rows.width)?,
        };
        let vector = vector_size(rows.width);
        let buckets = (ids.count() / TOKENS_PER_BUCKET)
            .next_power_of_two()
            .min(MOST_BUCKETS);
        embedding_backward::launch(
            &self.client,
            grid_of_units(buckets * rows.width / vector),
            full_cube(),
            vector,
            ids.arg(),
            Buffer::of(grad_output)?.arg(),
            grad_table.arg(),
            rows.width / vector,
            rows.held.start as u32,
            buckets,
        );
        Ok(grad_table.into_flat())
    }
}
