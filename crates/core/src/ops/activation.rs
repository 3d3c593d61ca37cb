//! SwiGLU and GELU.

use burn::Tensor;

use super::cast::narrow;
use super::custom::Op;
use crate::{Context, Result};

pub(crate) fn swiglu(ctx: &Context, gate: Tensor<3>, up: Tensor<3>) -> Result<Tensor<3>> {
    let kernels = ctx.kernels().clone();
    let (op, [gate, up]) = Op::begin([narrow(ctx, gate), narrow(ctx, up)], None);
    let output = kernels.swiglu(gate.clone(), up.clone())?;
    let gate = op.save(ctx, gate);
    let up = op.save(ctx, up);
    Ok(op.finish(output, move |grad_output| {
        Ok(kernels
            .swiglu_backward(gate.restore(), up.restore(), grad_output)?
            .map(Some))
    }))
}

pub(crate) fn gelu(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    let kernels = ctx.kernels().clone();
    let (op, [x]) = Op::begin([narrow(ctx, x)], None);
    let output = kernels.gelu(x.clone())?;
    let x = op.save(ctx, x);
    Ok(op.finish(output, move |grad_output| {
        Ok([Some(kernels.gelu_backward(x.restore(), grad_output)?)])
    }))
}
