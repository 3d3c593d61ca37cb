//! Looking up rows of a table.

use burn::Tensor;
use burn::tensor::{IndexingUpdateOp, Int};

use crate::host::{total, widen};
use crate::kernels::spec::{Embedded, IdCheck, TableRows};

/// For each id, the nearest held row, and `[tokens, 1]` with 1 where that is the id's own row.
fn nearest_rows(rows: &TableRows, ids: Tensor<1, Int>) -> (Tensor<1, Int>, Tensor<2>) {
    let wanted = ids - rows.held.start as i32;
    let nearest = wanted.clone().clamp(0, rows.held.len() as i32 - 1);
    let is_held = wanted.equal(nearest.clone()).float().unsqueeze_dim(1);
    (nearest, is_held)
}

pub fn embedding(rows: &TableRows, table: Tensor<1>, ids: Tensor<1, Int>) -> Embedded {
    let last_id = i32::try_from(rows.total - 1).unwrap_or(i32::MAX);
    let out_of_range = total(ids.clone().clamp(0, last_id).not_equal(ids.clone()).float());
    let (nearest, is_held) = nearest_rows(rows, ids);
    let found = table
        .reshape([rows.held.len(), rows.width])
        .select(0, nearest);
    Embedded {
        rows: widen(found) * is_held,
        ids: IdCheck::OnDevice(out_of_range),
    }
}

pub fn embedding_backward(
    rows: &TableRows,
    ids: Tensor<1, Int>,
    grad_output: Tensor<2>,
    sum: Option<Tensor<1>>,
) -> Tensor<1> {
    let shape = [rows.held.len(), rows.width];
    let sum = match sum {
        Some(sum) => sum.reshape(shape),
        None => Tensor::zeros(shape, &grad_output.device()),
    };
    let (nearest, is_held) = nearest_rows(rows, ids);
    sum.select_assign(0, nearest, grad_output * is_held, IndexingUpdateOp::Add)
        .flatten(0, 1)
}
