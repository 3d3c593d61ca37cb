//! Looking up rows of a table.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::Int;

use super::param::Handle;
use crate::engine::GradientPlacement;
use crate::kernels::{IdCheck, TableRows};
use crate::{Context, Param, Result};

/// The row of `table` for each id, where this rank holds the rows `held`; zeros for other ids.
pub(crate) fn lookup(
    ctx: &Context,
    table: &Param,
    ids: Tensor<2, Int>,
    held: Range<usize>,
    placement: GradientPlacement,
) -> Result<Tensor<3>> {
    let [batch, seq] = ids.dims();
    let ids = ids.inner().reshape([batch * seq]);
    let row_axis = table.axes()[0];
    let rows = TableRows {
        held,
        total: row_axis.values(),
        width: table.axes()[1].values(),
    };
    let kernels = ctx.kernels().clone();
    let (op, handle, values) = Handle::begin_alone(ctx, table, placement)?;
    let embedded = kernels.embedding(&rows, values, ids.clone())?;

    let mistake = |row: &str| {
        ctx.mistake(format!(
            "`{}` was asked for {row}, outside its axis {row_axis}",
            table.path()
        ))
    };
    match embedded.ids {
        IdCheck::InRange => {}
        IdCheck::OutOfRange(id) => return Err(mistake(&format!("row {id}"))),
        IdCheck::OnDevice(out_of_range) => ctx.fail_later_if(out_of_range, mistake("a row")),
    }

    Ok(op.finish(
        embedded.rows.reshape([batch, seq, rows.width]),
        move |grad_output| {
            handle.accumulate(move |sum| {
                kernels.embedding_backward(&rows, ids, grad_output.flatten(0, 1), sum)
            })?;
            Ok([None])
        },
    ))
}
