//! Parameters as tracked tensors, and the way their gradients reach the runtime.
//!
//! A backward closure holds a [`ParamHandle`] and never a parameter's values. ZeRO 3 can therefore
//! free the values after the forward pass, and gather them again for the backward pass.

use std::sync::Arc;

use burn::Tensor;

use super::custom::Op;
use super::exchange::all_reduce;
use crate::host::{flatten, place, widen};
use crate::kernels::Kernels;
use crate::pass::{GradientPlacement, Runtime};
use crate::{Context, Param, Result};

impl Param {
    /// The parameter's whole value, for plain Burn operations, with leading dimensions of 1 to make `D`.
    ///
    /// Burn keeps what such operations need until the backward pass, so under ZeRO 3 recompute a block that reads a
    /// large parameter this way. Layers have no such cost.
    pub fn value<const D: usize>(&self, ctx: &Context) -> Result<Tensor<D>> {
        let shape = self.padded_shape()?;
        Ok(whole(ctx, self)?.reshape(shape))
    }
}

/// A backward pass's access to one parameter's values and gradient.
pub(crate) struct ParamHandle {
    runtime: Arc<dyn Runtime>,
    kernels: Arc<dyn Kernels>,
    param: Param,
    /// `None` if the parameter needs no gradient.
    placement: Option<GradientPlacement>,
}

impl ParamHandle {
    pub(crate) fn new(ctx: &Context, param: &Param, placement: GradientPlacement) -> Self {
        Self {
            runtime: ctx.runtime().clone(),
            kernels: ctx.kernels().clone(),
            param: param.clone(),
            placement: ctx.trains(param).then_some(placement),
        }
    }

    /// The same handle, which takes no gradient.
    pub(crate) fn frozen(self) -> Self {
        Self {
            placement: None,
            ..self
        }
    }

    pub(crate) fn is_trained(&self) -> bool {
        self.placement.is_some()
    }

    /// This rank's shard of the parameter, flat.
    pub(crate) fn values(&self) -> Result<Tensor<1>> {
        self.runtime.value(&self.param)
    }

    /// Hands the runtime a job that takes the gradient so far and returns the new sum. The job is
    /// dropped if the parameter is frozen.
    pub(crate) fn accumulate(
        &self,
        job: impl FnOnce(Option<Tensor<1>>) -> Result<Tensor<1>> + Send + 'static,
    ) -> Result<()> {
        let Some(placement) = self.placement else {
            return Ok(());
        };
        self.runtime
            .add_gradient(&self.param, placement, Box::new(job))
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

/// This rank's tensor-parallel shard of `param`: flat, tracked and in `f32`.
pub(crate) fn local_shard(
    ctx: &Context,
    param: &Param,
    placement: GradientPlacement,
) -> Result<Tensor<1>> {
    check_is_plain(ctx, param)?;
    let handle = ParamHandle::new(ctx, param, placement);
    let op = Op::begin_without_inputs(ctx, handle.is_trained());
    let shard = widen(ctx.param_values(param)?).unsqueeze(); // [1, 1, values]

    let tracked = op.finish(shard, move |grad_shard| {
        handle.add(flatten(grad_shard))?;
        Ok([None])
    });
    Ok(flatten(tracked))
}

/// All values of `param`: flat, tracked and in `f32`.
fn whole(ctx: &Context, param: &Param) -> Result<Tensor<1>> {
    let Some(cut_dim) = param.axes().iter().position(|&axis| ctx.is_cut(axis)) else {
        return local_shard(ctx, param, ctx.placement());
    };

    check_is_plain(ctx, param)?;

    // View the parameter as `[before, cut, after]`, around the dimension that is cut.
    let runtime = ctx.runtime().clone();
    let cut_axis = param.axes()[cut_dim];
    let share = runtime.share(cut_axis);
    let local = share.values(cut_axis);
    let shape = param.shape();
    let before: usize = shape[..cut_dim].iter().product();
    let after: usize = shape[cut_dim + 1..].iter().product();

    let handle = ParamHandle::new(ctx, param, GradientPlacement::Replicated);
    let op = Op::begin_without_inputs(ctx, handle.is_trained());
    let shard = widen(ctx.param_values(param)?).reshape([before, local.len(), after]);

    // Each rank puts its shard among zeros, and an all-reduce joins the shards.
    let padded = place(shard, 1, local.clone(), shape[cut_dim]);
    let whole = all_reduce(runtime.as_ref(), share.once(padded))?;

    // Under sequence parallelism each rank's gradient covers only that rank's positions.
    let is_gradient_partial = ctx.sequence_split;
    let tracked = op.finish(whole, move |mut grad_whole| {
        if is_gradient_partial {
            grad_whole = all_reduce(runtime.as_ref(), grad_whole)?;
        }
        let grad_shard = grad_whole.narrow(1, local.start, local.len());
        handle.add(flatten(grad_shard))?;
        Ok([None])
    });
    Ok(flatten(tracked))
}

fn check_is_plain(ctx: &Context, param: &Param) -> Result<()> {
    if ctx.part.adapters.contains_key(&param.index()) {
        return Err(ctx.model_error(format!(
            "`{}` is read as a value, which would leave out its adapter; remove its layer from lora.targets",
            param.path()
        )));
    }
    if param.experts().is_none() {
        return Ok(());
    }
    Err(ctx.model_error(format!(
        "`{}` holds experts, of which a rank may have only some; use it through `Routing::dispatch`",
        param.path()
    )))
}
