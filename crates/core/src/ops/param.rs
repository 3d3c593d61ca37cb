//! Parameters as tracked tensors, and the way their gradients reach the runtime.

use std::sync::Arc;

use burn::Tensor;

use super::custom::Op;
use super::exchange;
use crate::engine::{GradientPlacement, Runtime};
use crate::host::{flatten, place, widen};
use crate::kernels::Kernels;
use crate::{Context, Param, Result};

/// What an operation saves in place of a parameter's values, so that they can be freed until the backward pass.
pub(crate) struct Handle {
    runtime: Arc<dyn Runtime>,
    kernels: Arc<dyn Kernels>,
    param: Param,
    /// `None` if the parameter needs no gradient.
    placement: Option<GradientPlacement>,
}

impl Handle {
    pub(crate) fn new(ctx: &Context, param: &Param, placement: GradientPlacement) -> Self {
        let placement = ctx.trains(param).then_some(placement);
        Self {
            runtime: ctx.runtime().clone(),
            kernels: ctx.kernels().clone(),
            param: param.clone(),
            placement,
        }
    }

    /// Starts an operation on `x` and `param`; also returns `x` untracked and the parameter's values.
    pub(crate) fn begin(
        ctx: &Context,
        x: Tensor<3>,
        param: &Param,
        placement: GradientPlacement,
    ) -> Result<(Op<1>, Self, Tensor<3>, Tensor<1>)> {
        let handle = Self::new(ctx, param, placement);
        let (op, [x]) = Op::begin([x], handle.is_trained().then_some(ctx));
        Ok((op, handle, x, ctx.values_of(param)?))
    }

    /// Starts an operation on `param` alone.
    pub(crate) fn begin_alone(
        ctx: &Context,
        param: &Param,
        placement: GradientPlacement,
    ) -> Result<(Op<1>, Self, Tensor<1>)> {
        let (op, handle, _, values) = Self::begin(
            ctx,
            Tensor::empty([1, 1, 1], &ctx.device()),
            param,
            placement,
        )?;
        Ok((op, handle, values))
    }

    pub(crate) fn is_trained(&self) -> bool {
        self.placement.is_some()
    }

    pub(crate) fn values(&self) -> Result<Tensor<1>> {
        self.runtime.value(&self.param)
    }

    /// Hands the runtime a job that adds to the gradient so far.
    pub(crate) fn accumulate(
        &self,
        job: impl FnOnce(Option<Tensor<1>>) -> Result<Tensor<1>> + Send + 'static,
    ) -> Result<()> {
        match self.placement {
            Some(placement) => self
                .runtime
                .add_gradient(&self.param, placement, Box::new(job)),
            None => Ok(()),
        }
    }

    /// Adds `gradient`, which is `f32`, to the gradient so far.
    pub(crate) fn add(&self, gradient: Tensor<1>) -> Result<()> {
        let kernels = self.kernels.clone();
        self.accumulate(move |sum| match sum {
            Some(sum) => Ok(kernels.add(sum, gradient)),
            None => Ok(gradient),
        })
    }

    /// Adds all of `rows` to the gradient so far.
    pub(crate) fn add_rows(&self, rows: Tensor<2>) -> Result<()> {
        let kernels = self.kernels.clone();
        self.accumulate(move |sum| kernels.sum_rows(rows, sum))
    }
}

/// The values of `param` that this rank holds, flat and in `f32`.
pub(crate) fn held(
    ctx: &Context,
    param: &Param,
    placement: GradientPlacement,
) -> Result<Tensor<1>> {
    let (op, handle, values) = Handle::begin_alone(ctx, param, placement)?;
    Ok(flatten(op.finish(
        widen(values).unsqueeze(),
        move |gradient| {
            handle.add(flatten(gradient))?;
            Ok([None])
        },
    )))
}

/// All values of `param`, flat and in `f32`.
pub(crate) fn whole(ctx: &Context, param: &Param) -> Result<Tensor<1>> {
    let runtime = ctx.runtime().clone();
    let Some(dim) = param
        .axes()
        .iter()
        .position(|&axis| runtime.share(axis).is_cut(axis))
    else {
        return held(ctx, param, ctx.placement());
    };
    let shape = param.shape();
    let share = runtime.share(param.axes()[dim]);
    let range = share.values(param.axes()[dim]);
    let held_shape = [
        shape[..dim].iter().product(),
        range.len(),
        shape[dim + 1..].iter().product(),
    ];

    // Each rank puts its own values among zeros, and an all-reduce joins them.
    let (op, handle, values) = Handle::begin_alone(ctx, param, GradientPlacement::Replicated)?;
    let placed = place(
        widen(values).reshape(held_shape),
        1,
        range.clone(),
        shape[dim],
    );
    let all = exchange::sum(&*runtime, share.once(placed))?;
    let is_gradient_partial = ctx.sequence_split;
    Ok(flatten(op.finish(all, move |gradient| {
        let gradient = if is_gradient_partial {
            exchange::sum(&*runtime, gradient)?
        } else {
            gradient
        };
        handle.add(flatten(gradient.narrow(1, range.start, range.len())))?;
        Ok([None])
    })))
}
