//! Choosing experts, moving rows, and products with a matrix for each group of rows.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::{DType, Int};

use super::dropout::count_up;
use crate::Result;
use crate::host::{self, cast, flatten, widen};
use crate::kernels::expert_spec::{RowGroups, RowSources};
use crate::kernels::spec::{Destination, Matrix};

pub fn top_k(scores: Tensor<2>, k: usize) -> Tensor<1, Int> {
    let [rows, width] = scores.dims();
    let columns = count_up(width, &scores.device())
        .unsqueeze::<2>()
        .expand([rows, width]);

    // Minus infinity marks the columns that have been chosen, so no score may be that.
    let mut remaining = scores.clamp_min(f32::MIN);
    let mut chosen = Vec::new();
    for _ in 0..k {
        let best = remaining.clone().argmax(1); // [rows, 1]
        let is_best = columns.clone().equal(best.clone().expand([rows, width]));
        remaining = remaining.mask_fill(is_best, f32::NEG_INFINITY);
        chosen.push(best);
    }
    Tensor::cat(chosen, 1).reshape([rows * k])
}

/// `[result rows, per_row, width]` in `f32`.
fn source_rows(x: Tensor<2>, sources: &RowSources) -> Tensor<3> {
    let width = x.dims()[1];
    let rows = widen(x.select(0, sources.rows.clone().clamp_min(0)));
    let is_missing = sources
        .rows
        .clone()
        .lower_elem(0)
        .unsqueeze_dim::<2>(1)
        .expand(rows.dims());
    rows.mask_fill(is_missing, 0.0)
        .reshape([sources.result_rows(), sources.per_row, width])
}

pub fn gather_rows(
    x: Tensor<2>,
    sources: &RowSources,
    weights: Option<Tensor<1>>,
    dtype: DType,
) -> Tensor<2> {
    let mut rows = source_rows(x, sources);
    let [result_rows, per_row, width] = rows.dims();
    if let Some(weights) = weights {
        rows = rows * weights.reshape([result_rows, per_row, 1]);
    }
    cast(rows.sum_dim(1).reshape([result_rows, width]), dtype)
}

pub fn dot_rows(a: Tensor<2>, x: Tensor<2>, sources: &RowSources) -> Tensor<1> {
    flatten((source_rows(x, sources) * a.unsqueeze_dim(1)).sum_dim(2))
}

/// Some of the stored rows of `matrix`.
fn stored_rows(matrix: &Matrix, rows: Range<usize>) -> Matrix {
    let values = rows.start * matrix.row_len..rows.end * matrix.row_len;
    Matrix {
        values: host::window(&matrix.values, values),
        ..*matrix
    }
}

/// Joins the groups' `f32` results, and puts them where `destination` says.
fn deliver(results: Vec<Tensor<1>>, destination: Destination) -> Tensor<1> {
    let joined = host::join(results, 0);
    match destination {
        Destination::New(dtype) => cast(joined, dtype),
        Destination::AddTo(sum) => {
            let dtype = sum.dtype();
            cast(widen(sum) + joined, dtype)
        }
    }
}

/// One call of `matmul` for each group.
pub fn grouped_matmul(
    matmul: impl Fn(Matrix, Matrix, Destination) -> Result<Tensor<1>>,
    x: Matrix,
    weights: Matrix,
    groups: &RowGroups,
    destination: Destination,
) -> Result<Tensor<1>> {
    let rows_per_weight = weights.stored_shape()[0] / groups.ranges().len();
    let outputs = rows_per_weight * weights.row_len / x.row_len;

    let mut results = Vec::new();
    for (group, rows) in groups.ranges().iter().enumerate() {
        if !rows.is_empty() {
            let weight = stored_rows(
                &weights,
                group * rows_per_weight..(group + 1) * rows_per_weight,
            );
            results.push(matmul(
                stored_rows(&x, rows.clone()),
                weight,
                Destination::New(DType::F32),
            )?);
        }
    }

    let left_over = x.stored_shape()[0] - groups.end();
    if left_over > 0 {
        results.push(host::zeros(left_over * outputs, &x.values.device()));
    }
    Ok(deliver(results, destination))
}

/// One call of `matmul` for each group.
pub fn grouped_weight_gradient(
    matmul: impl Fn(Matrix, Matrix, Destination) -> Result<Tensor<1>>,
    a: Matrix,
    b: Matrix,
    groups: &RowGroups,
    destination: Destination,
) -> Result<Tensor<1>> {
    let mut results = Vec::new();
    for rows in groups.ranges() {
        if rows.is_empty() {
            results.push(host::zeros(a.row_len * b.row_len, &a.values.device()));
        } else {
            let left = stored_rows(&a, rows.clone()).transposed();
            results.push(matmul(
                left,
                stored_rows(&b, rows.clone()),
                Destination::New(DType::F32),
            )?);
        }
    }
    Ok(deliver(results, destination))
}
