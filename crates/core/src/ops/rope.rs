//! Rotary positions. The backward pass of a rotation is the opposite rotation, so the input is not
//! saved.

use burn::Tensor;

use super::cast::to_compute_dtype;
use super::custom::Op;
use crate::kernels::RopeLayout;
use crate::{Context, Result};

/// Rotates each head of `x`. `cos_sin` is `[batch, seq, 2 * pairs]`: each token's cosines, and then
/// its sines.
pub(crate) fn rope(
    ctx: &Context,
    x: Tensor<3>,
    cos_sin: Tensor<3>,
    layout: RopeLayout,
) -> Result<Tensor<3>> {
    let kernels = ctx.kernels().clone();
    let (op, [x]) = Op::begin([to_compute_dtype(ctx, x)]);
    let output = kernels.rope(x, cos_sin.clone(), layout, false)?;

    Ok(op.finish(output, move |grad_output| {
        let grad_x = kernels.rope(grad_output, cos_sin, layout, true)?;
        Ok([Some(grad_x)])
    }))
}
