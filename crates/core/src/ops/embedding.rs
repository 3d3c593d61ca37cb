//! Looking up rows of a table.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use super::param::ParamHandle;
use crate::kernels::{IdCheck, TableRows};
use crate::pass::GradientPlacement;
use crate::{Context, Param, Result};

/// The row of `table` for each id, `[batch, seq, width]`. This rank holds the rows `local_rows`,
/// and gives zeros for other ids.
pub(crate) fn lookup(
    ctx: &Context,
    table: &Param,
    ids: Tensor<2, Int>,
    local_rows: Range<usize>,
    placement: GradientPlacement,
) -> Result<Tensor<3>> {
    let [batch, seq] = ids.dims();
    let ids = ids.inner().reshape([batch * seq]);
    let row_axis = table.axes()[0];
    let rows = TableRows {
        held: local_rows,
        total: row_axis.values(),
        width: table.axes()[1].values(),
    };

    let kernels = ctx.kernels().clone();
    let handle = ParamHandle::new(ctx, table, placement);
    let op = Op::begin_without_inputs(ctx, handle.is_trained());
    let embedded = kernels.embedding(&rows, ctx.param_values(table)?, ids.clone())?;

    let out_of_range = |row: &str| {
        let path = table.path();
        ctx.model_error(format!(
            "`{path}` was asked for {row}, outside its axis {row_axis}"
        ))
    };
    match embedded.ids {
        IdCheck::InRange => {}
        IdCheck::OutOfRange(id) => return Err(out_of_range(&format!("row {id}"))),
        IdCheck::OnDevice(flag) => ctx.fail_later_if(flag, out_of_range("a row")),
    }

    let output = embedded.rows.reshape([batch, seq, rows.width]);
    Ok(op.finish(output, move |grad_output| {
        handle.accumulate(move |grad_table| {
            kernels.embedding_backward(&rows, ids, grad_output.flatten(0, 1), grad_table)
        })?;
        Ok([None])
    }))
}
