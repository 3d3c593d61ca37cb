//! A bias for each expert.

use burn::Tensor;
use burn::tensor::DType;

use super::custom::Op;
use super::param::ParamHandle;
use crate::kernels::{Destination, Matrix, RowGroups, RowSources};
use crate::pass::GradientPlacement;
use crate::{Context, Param, Result};

/// Adds `share` times its expert's row of `bias` to each of `rows`, which are `[1, rows, width]`.
pub(crate) fn add_expert_bias(
    ctx: &Context,
    rows: Tensor<3>,
    bias: &Param,
    groups: &RowGroups,
    share: f32,
) -> Result<Tensor<3>> {
    let [_, row_count, width] = rows.dims();
    let dtype = rows.dtype();
    let device = ctx.device();

    // The rows after the last group belong to no expert.
    let mut expert_of_row = vec![-1; row_count];
    for (expert, rows) in groups.ranges().iter().enumerate() {
        expert_of_row[rows.clone()].fill(expert as i32);
    }
    let sources = RowSources::new(expert_of_row, 1, &device);

    let kernels = ctx.kernels().clone();
    let handle = ParamHandle::new(ctx, bias, GradientPlacement::Partial);
    let (op, [rows]) = Op::begin_with_params(ctx, [rows], handle.is_trained());
    let table = ctx
        .param_values(bias)?
        .reshape([groups.ranges().len(), width])
        * share;
    let output = rows
        + kernels
            .gather_rows(table, &sources, None, dtype)?
            .unsqueeze();

    let groups = groups.clone();
    Ok(op.finish(output, move |grad_output| {
        // A product with a constant column sums the rows of all groups at once.
        let grad_rows = Matrix::rows_of(grad_output.clone());
        handle.accumulate(move |sum| {
            let column = Matrix::rows_of(Tensor::<3>::full(
                [1, row_count, 1],
                share,
                (&device, dtype),
            ));
            kernels.grouped_weight_gradient(
                column,
                grad_rows,
                &groups,
                Destination::accumulating(sum, DType::F32),
            )
        })?;
        Ok([Some(grad_output)])
    }))
}
