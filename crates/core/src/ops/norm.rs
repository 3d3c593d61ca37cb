//! RMS norm and layer norm, alone or together with the residual sum before them.

use std::sync::Arc;

use burn::Tensor;

use super::custom::Op;
use super::junction::Junction;
use super::param::Handle;
use crate::engine::GradientPlacement;
use crate::kernels::{Kernels, NormSpec, Normed, SavedTensor};
use crate::{Context, Param, Result};

/// A norm over each run of as many values as `weight` has.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weight: &'a Param,
    /// A layer norm has one, and also removes the mean.
    pub bias: Option<&'a Param>,
    pub eps: f32,
    pub placement: GradientPlacement,
}

/// What the backward pass needs.
struct Backward {
    kernels: Arc<dyn Kernels>,
    weight: Handle,
    bias: Option<Handle>,
    eps: f32,
    input: SavedTensor,
}

impl Backward {
    /// The input's gradient, with `grad_residual` added to it.
    fn run(self, grad_output: Tensor<3>, grad_residual: Option<Tensor<3>>) -> Result<Tensor<3>> {
        let spec = NormSpec {
            weight: self.weight.values()?,
            eps: self.eps,
            centered: self.bias.is_some(),
        };
        if let Some(bias) = &self.bias {
            bias.add_rows(grad_output.clone().flatten(0, 1))?;
        }
        let gradients =
            self.kernels
                .norm_backward(spec, self.input.restore(), grad_output, grad_residual)?;
        self.weight.add_rows(gradients.weight_rows)?;
        Ok(gradients.input)
    }
}

impl Norm<'_> {
    fn is_trained(self, ctx: &Context) -> bool {
        ctx.trains(self.weight) || self.bias.is_some_and(|bias| ctx.trains(bias))
    }

    fn run<const N: usize>(
        self,
        ctx: &Context,
        op: &Op<N>,
        x: Tensor<3>,
        branch: Option<Tensor<3>>,
    ) -> Result<(Normed, Backward)> {
        let spec = NormSpec {
            weight: ctx.values_of(self.weight)?,
            eps: self.eps,
            centered: self.bias.is_some(),
        };
        let bias_values = self.bias.map(|bias| ctx.values_of(bias)).transpose()?;
        let normed = ctx.kernels().norm(spec, x, branch, bias_values)?;
        let backward = Backward {
            kernels: ctx.kernels().clone(),
            weight: Handle::new(ctx, self.weight, self.placement),
            bias: self.bias.map(|bias| Handle::new(ctx, bias, self.placement)),
            eps: self.eps,
            input: op.save(ctx, normed.input.clone()),
        };
        Ok((normed, backward))
    }

    pub(crate) fn forward(self, ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
        let (op, [x]) = Op::begin([x], self.is_trained(ctx).then_some(ctx));
        let (normed, backward) = self.run(ctx, &op, x, None)?;
        Ok(op.finish(normed.output, move |grad_output| {
            Ok([Some(backward.run(grad_output, None)?)])
        }))
    }

    /// `x + branch`, and its norm. One kernel makes both, and one takes both of their gradients.
    pub(crate) fn forward_residual(
        self,
        ctx: &Context,
        x: Tensor<3>,
        branch: Tensor<3>,
    ) -> Result<Normed> {
        #[derive(Default)]
        struct OutputGradients {
            sum: Option<Tensor<3>>,
            normed: Option<Tensor<3>>,
        }

        let (op, [x, branch]) = Op::begin([x, branch], self.is_trained(ctx).then_some(ctx));
        let (normed, backward) = self.run(ctx, &op, x, Some(branch))?;
        let junction = Junction::finish(
            op,
            &normed.input,
            move |gradients: Option<OutputGradients>| {
                let gradients = gradients.unwrap_or_default();
                let grad_sum = match gradients.normed {
                    Some(grad_normed) => Some(backward.run(grad_normed, gradients.sum)?),
                    None => gradients.sum,
                };
                Ok([grad_sum.clone(), grad_sum])
            },
        );

        // A node of Burn's tape has one output, so each of the two gets a node that hands its gradient to the junction.
        let record =
            |output: Tensor<3>, slot: fn(&mut OutputGradients) -> &mut Option<Tensor<3>>| {
                let (op, _) = Op::begin([junction.stand_in.clone()], None);
                let contributor = junction.contributor();
                op.finish(output, move |gradient| {
                    contributor.contribute(|gradients| {
                        let mut gradients = gradients.unwrap_or_default();
                        *slot(&mut gradients) = Some(gradient);
                        Ok(gradients)
                    })
                })
            };
        Ok(Normed {
            input: record(normed.input, |gradients| &mut gradients.sum),
            output: record(normed.output, |gradients| &mut gradients.normed),
        })
    }
}
