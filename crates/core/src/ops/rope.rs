//! Rotary positions.

use burn::Tensor;

use super::cast::narrow;
use super::custom::Op;
use crate::{Context, Result};

/// Rotates each head of `x` by its token's `angles`: `[batch, seq, head_dim]`, the cosines and then the sines.
pub(crate) fn rope(ctx: &Context, x: Tensor<3>, angles: Tensor<3>) -> Result<Tensor<3>> {
    let kernels = ctx.kernels().clone();
    let (op, [x]) = Op::begin([narrow(ctx, x)], None);
    let output = kernels.rope(x, angles.clone(), false)?;
    Ok(op.finish(output, move |grad_output| {
        Ok([Some(kernels.rope(grad_output, angles, true)?)])
    }))
}
