//! The short causal convolution. Only its input is saved.

use burn::Tensor;

use super::cast::to_compute_dtype;
use super::custom::Op;
use super::history::with_history;
use super::param::ParamHandle;
use crate::kernels::ShortConvSpec;
use crate::pass::GradientPlacement;
use crate::{Context, Param, Result};

/// Convolves `x`, which is within a parallel region, with `weight`, `[channels, 1, taps]`.
pub(crate) fn short_conv(ctx: &Context, x: Tensor<3>, weight: &Param) -> Result<Tensor<3>> {
    let channels = x.dims()[2];
    let taps = weight.shape()[2];
    let positions = ctx.positions_at(ctx.context_positions());
    let spec_with = move |values: Tensor<1>| ShortConvSpec {
        weight: values.reshape([channels, taps]),
        positions: positions.clone(),
    };

    let x = with_history(ctx, to_compute_dtype(ctx, x), taps - 1)?;
    let kernels = ctx.kernels().clone();
    let handle = ParamHandle::new(ctx, weight, GradientPlacement::Partial);
    let (op, [x]) = Op::begin_with_params(ctx, [x], handle.is_trained());
    let output = kernels.short_conv(spec_with(ctx.param_values(weight)?), x.clone())?;

    let x = op.save(ctx, x);
    Ok(op.finish(output, move |grad_output| {
        let grads =
            kernels.short_conv_backward(spec_with(handle.values()?), x.restore(), grad_output)?;
        handle.add(grads.weight)?;
        Ok([Some(grads.input)])
    }))
}
