//! Parameters as tracked tensors, and the way their gradients reach the runtime.

use std::sync::Arc;

use ashloom_kernels::Cpu;
use burn::Tensor;

use super::custom::Op;
use super::{exchange, flatten, place};
use crate::engine::host::Values;
use crate::engine::{Extent, Runtime};
use crate::{Context, Param, Result};

/// What an operation saves in place of a parameter's values, so that they can be freed until the backward pass.
pub(crate) struct Handle {
    runtime: Arc<dyn Runtime>,
    param: Param,
    /// `None` if the parameter needs no gradient.
    extent: Option<Extent>,
    cpu: Option<Cpu>,
}

impl Handle {
    /// Starts an operation on `x` and `param`; also returns `x` untracked and the parameter's values.
    pub(crate) fn begin(
        ctx: &Context,
        x: Tensor<3>,
        param: &Param,
        extent: Extent,
    ) -> Result<(Op<1>, Self, Tensor<3>, Tensor<1>)> {
        let extent = ctx.trains(param).then_some(extent);
        let (op, [x]) = Op::begin([x], extent.map(|_| ctx));
        let handle = Self { runtime: ctx.runtime().clone(), param: param.clone(), extent, cpu: ctx.cpu() };
        Ok((op, handle, x, ctx.values_of(param)?))
    }

    /// Starts an operation on `param` alone.
    pub(crate) fn begin_alone(ctx: &Context, param: &Param, extent: Extent) -> Result<(Op<1>, Self, Tensor<1>)> {
        let (op, handle, _, values) = Self::begin(ctx, Tensor::zeros([1, 1, 1], &ctx.device()), param, extent)?;
        Ok((op, handle, values))
    }

    pub(crate) fn is_trained(&self) -> bool {
        self.extent.is_some()
    }

    pub(crate) fn values(&self) -> Result<Tensor<1>> {
        self.runtime.value(&self.param)
    }

    /// Hands the runtime a job that adds to the gradient so far.
    pub(crate) fn accumulate(&self, job: impl FnOnce(Option<Tensor<1>>) -> Tensor<1> + Send + 'static) {
        if let Some(extent) = self.extent {
            self.runtime.add_gradient(&self.param, extent, Box::new(job));
        }
    }

    pub(crate) fn add(&self, gradient: impl FnOnce() -> Tensor<1> + Send + 'static) {
        let cpu = self.cpu;
        self.accumulate(move |sum| match (sum, cpu) {
            (None, _) => gradient(),
            (Some(sum), None) => sum + gradient(),
            (Some(sum), Some(cpu)) => {
                let mut sum = Values::of(sum);
                cpu.add_assign(sum.make_mut(), &Values::of(gradient()));
                sum.into_tensor()
            }
        });
    }
}

/// The values of `param` that this rank holds, flat.
pub(crate) fn held(ctx: &Context, param: &Param, extent: Extent) -> Result<Tensor<1>> {
    let (op, handle, values) = Handle::begin_alone(ctx, param, extent)?;
    Ok(flatten(op.finish(values.unsqueeze(), move |gradient| {
        handle.add(move || flatten(gradient));
        Ok([None])
    })))
}

/// All values of `param`, flat.
pub(crate) fn whole(ctx: &Context, param: &Param) -> Result<Tensor<1>> {
    let (runtime, shape) = (ctx.runtime().clone(), param.shape());
    let Some(dim) = param.axes().iter().position(|&axis| runtime.share(axis).is_cut(axis)) else {
        return held(ctx, param, ctx.extent());
    };
    let share = runtime.share(param.axes()[dim]);
    let (range, is_partial) = (share.values(param.axes()[dim]), ctx.sequence_split);
    let held_shape = [shape[..dim].iter().product(), range.len(), shape[dim + 1..].iter().product()];
    let (op, handle, values) = Handle::begin_alone(ctx, param, Extent::Complete)?;
    let all = exchange::sum(&*runtime, share.once(place(values.reshape(held_shape), 1, range.clone(), shape[dim])))?;
    Ok(flatten(op.finish(all, move |gradient| {
        let gradient = if is_partial { exchange::sum(&*runtime, gradient)? } else { gradient };
        handle.add(move || flatten(gradient.narrow(1, range.start, range.len())));
        Ok([None])
    })))
}
