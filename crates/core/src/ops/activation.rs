//! The activations. They save only their inputs, and the backward pass recomputes the rest.

use burn::Tensor;

use super::cast::to_compute_dtype;
use super::custom::Op;
use crate::kernels::{ClampedSwiglu, Kernels};
use crate::{Context, Result};

pub(crate) fn swiglu(ctx: &Context, gate: Tensor<3>, up: Tensor<3>) -> Result<Tensor<3>> {
    let gate = to_compute_dtype(ctx, gate);
    let up = to_compute_dtype(ctx, up);

    let kernels = ctx.kernels().clone();
    let (op, [gate, up]) = Op::begin([gate, up]);
    let output = kernels.swiglu(gate.clone(), up.clone())?;

    let gate = op.save(ctx, gate);
    let up = op.save(ctx, up);
    Ok(op.finish(output, move |grad_output| {
        let [grad_gate, grad_up] =
            kernels.swiglu_backward(gate.restore(), up.restore(), grad_output)?;
        Ok([Some(grad_gate), Some(grad_up)])
    }))
}

pub(crate) fn gelu(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    elementwise(ctx, x, <dyn Kernels>::gelu, <dyn Kernels>::gelu_backward)
}

pub(crate) fn exact_gelu(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    elementwise(
        ctx,
        x,
        <dyn Kernels>::exact_gelu,
        <dyn Kernels>::exact_gelu_backward,
    )
}

pub(crate) fn silu(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    elementwise(ctx, x, <dyn Kernels>::silu, <dyn Kernels>::silu_backward)
}

type Forward = fn(&(dyn Kernels + 'static), Tensor<3>) -> Result<Tensor<3>>;
/// Takes the input and the output's gradient.
type Backward = fn(&(dyn Kernels + 'static), Tensor<3>, Tensor<3>) -> Result<Tensor<3>>;

fn elementwise(
    ctx: &Context,
    x: Tensor<3>,
    forward: Forward,
    backward: Backward,
) -> Result<Tensor<3>> {
    let kernels = ctx.kernels().clone();
    let (op, [x]) = Op::begin([to_compute_dtype(ctx, x)]);
    let output = forward(&*kernels, x.clone())?;

    let x = op.save(ctx, x);
    Ok(op.finish(output, move |grad_output| {
        Ok([Some(backward(&*kernels, x.restore(), grad_output)?)])
    }))
}

pub(crate) fn clamped_swiglu(
    ctx: &Context,
    spec: ClampedSwiglu,
    pairs: Tensor<3>,
) -> Result<Tensor<3>> {
    let kernels = ctx.kernels().clone();
    let (op, [pairs]) = Op::begin([to_compute_dtype(ctx, pairs)]);
    let output = kernels.clamped_swiglu(spec, pairs.clone())?;

    let pairs = op.save(ctx, pairs);
    Ok(op.finish(output, move |grad_output| {
        Ok([Some(kernels.clamped_swiglu_backward(
            spec,
            pairs.restore(),
            grad_output,
        )?)])
    }))
}
