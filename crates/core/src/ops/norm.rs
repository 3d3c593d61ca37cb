//! RMS norm and layer norm, alone or together with the residual sum before them.
//!
//! Only the norm's input is saved. The backward pass computes the statistics again.

use std::sync::Arc;

use burn::Tensor;

use super::custom::Op;
use super::junction::Junction;
use super::param::ParamHandle;
use crate::kernels::{Kernels, NormSpec, Normed, SavedTensor};
use crate::pass::GradientPlacement;
use crate::{Context, Param, Result};

/// A norm over each run of as many values as `weight` has.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weight: &'a Param,
    /// With a bias the norm is a layer norm, and also removes the mean.
    pub bias: Option<&'a Param>,
    /// Whether the norm scales by `1 + weight`.
    pub adds_one: bool,
    pub eps: f32,
    pub placement: GradientPlacement,
}

impl Norm<'_> {
    pub(crate) fn forward(self, ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
        let (op, [x]) = Op::begin_with_params(ctx, [x], self.is_trained(ctx));
        let normed = self.compute(ctx, x, None)?;

        let backward = self.prepare_backward(ctx, op.save(ctx, normed.input));
        Ok(op.finish(normed.output, move |grad_output| {
            let grad_x = backward.run(grad_output, None)?;
            Ok([Some(grad_x)])
        }))
    }

    /// `x + branch`, and the norm of that sum. One kernel makes both outputs, and one kernel takes
    /// both of their gradients.
    pub(crate) fn forward_residual(
        self,
        ctx: &Context,
        x: Tensor<3>,
        branch: Tensor<3>,
    ) -> Result<Normed> {
        let (op, [x, branch]) = Op::begin_with_params(ctx, [x, branch], self.is_trained(ctx));
        let normed = self.compute(ctx, x, Some(branch))?;

        // A node of Burn's tape has one output. So the operation is a junction, and each of its two
        // outputs gets a node that hands its gradient to the junction.
        let backward = self.prepare_backward(ctx, op.save(ctx, normed.input.clone()));
        let device = normed.input.device();
        let junction = Junction::finish(op, &device, move |grads: Option<OutputGradients>| {
            let grads = grads.unwrap_or_default();
            let grad_sum = match grads.normed {
                Some(grad_normed) => Some(backward.run(grad_normed, grads.sum)?),
                None => grads.sum,
            };
            // Both addends get the gradient of their sum.
            Ok([grad_sum.clone(), grad_sum])
        });

        Ok(Normed {
            input: record_output(&junction, normed.input, |grads| &mut grads.sum),
            output: record_output(&junction, normed.output, |grads| &mut grads.normed),
        })
    }

    fn is_trained(self, ctx: &Context) -> bool {
        ctx.trains(self.weight) || self.bias.is_some_and(|bias| ctx.trains(bias))
    }

    fn compute(self, ctx: &Context, x: Tensor<3>, branch: Option<Tensor<3>>) -> Result<Normed> {
        let spec = NormSpec {
            weight: scale_of(ctx.param_values(self.weight)?, self.adds_one),
            eps: self.eps,
            centered: self.bias.is_some(),
        };
        let bias = self.bias.map(|bias| ctx.param_values(bias)).transpose()?;
        ctx.kernels().norm(spec, x, branch, bias)
    }

    fn prepare_backward(self, ctx: &Context, input: SavedTensor) -> NormBackward {
        NormBackward {
            kernels: ctx.kernels().clone(),
            weight: ParamHandle::new(ctx, self.weight, self.placement),
            bias: self
                .bias
                .map(|bias| ParamHandle::new(ctx, bias, self.placement)),
            adds_one: self.adds_one,
            eps: self.eps,
            input,
        }
    }
}

/// What a norm multiplies by.
pub(crate) fn scale_of(weight: Tensor<1>, adds_one: bool) -> Tensor<1> {
    if adds_one { weight + 1.0 } else { weight }
}

/// What a norm's backward pass needs.
struct NormBackward {
    kernels: Arc<dyn Kernels>,
    weight: ParamHandle,
    bias: Option<ParamHandle>,
    adds_one: bool,
    eps: f32,
    input: SavedTensor,
}

impl NormBackward {
    /// Accumulates the parameters' gradients, and returns the input's gradient plus
    /// `grad_residual`.
    fn run(self, grad_output: Tensor<3>, grad_residual: Option<Tensor<3>>) -> Result<Tensor<3>> {
        let spec = NormSpec {
            weight: scale_of(self.weight.values()?, self.adds_one),
            eps: self.eps,
            centered: self.bias.is_some(),
        };
        if let Some(bias) = &self.bias {
            bias.add_rows(grad_output.clone().flatten(0, 1))?;
        }

        let input = self.input.restore();
        let grads = self
            .kernels
            .norm_backward(spec, input, grad_output, grad_residual)?;
        self.weight.add_rows(grads.weight_rows)?;
        Ok(grads.input)
    }
}

/// The gradients of the two outputs of [`Norm::forward_residual`]. An unused output has none.
#[derive(Default)]
struct OutputGradients {
    sum: Option<Tensor<3>>,
    normed: Option<Tensor<3>>,
}

/// Records `output` with a backward pass that stores the output's gradient in its `slot`.
fn record_output(
    junction: &Junction<OutputGradients>,
    output: Tensor<3>,
    slot: fn(&mut OutputGradients) -> &mut Option<Tensor<3>>,
) -> Tensor<3> {
    let (op, _) = Op::begin([junction.stand_in.clone()]);
    let contributor = junction.contributor();

    op.finish(output, move |grad_output| {
        let grad_stand_in = contributor.contribute(|grads| {
            let mut grads = grads.unwrap_or_default();
            *slot(&mut grads) = Some(grad_output);
            Ok(grads)
        })?;
        Ok([grad_stand_in])
    })
}

/// `length * x / sqrt(Σ x² + eps)` over each run of `width` values: an RMS norm with a fixed weight.
pub(crate) fn l2_normalize(
    ctx: &Context,
    x: Tensor<3>,
    width: usize,
    length: f32,
    eps: f32,
) -> Result<Tensor<3>> {
    let spec = NormSpec {
        weight: Tensor::full([width], length / (width as f32).sqrt(), &ctx.device()),
        eps: eps / width as f32,
        centered: false,
    };
    let kernels = ctx.kernels().clone();
    let (op, [x]) = Op::begin([x]);
    let normed = kernels.norm(spec.clone(), x, None, None)?;

    let input = op.save(ctx, normed.input);
    Ok(op.finish(normed.output, move |grad_output| {
        let grads = kernels.norm_backward(spec, input.restore(), grad_output, None)?;
        Ok([Some(grads.input)])
    }))
}
