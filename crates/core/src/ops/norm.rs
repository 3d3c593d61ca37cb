use ashloom_kernels::Norm;
use burn::Tensor;

use super::param::{Handle, held};
use crate::engine::Extent;
use crate::engine::host::{self, Values};
use crate::{Context, Param, Result};

/// Normalizes each run of as many values as `weight` has; `centered` removes its mean first.
pub(crate) fn norm(
    ctx: &Context,
    x: Tensor<3>,
    weight: &Param,
    eps: f32,
    centered: bool,
    extent: Extent,
) -> Result<Tensor<3>> {
    let shape = x.dims();
    let Some(cpu) = ctx.cpu() else {
        let rows = x.reshape([shape.iter().product::<usize>() / weight.count(), weight.count()]);
        let rows = if centered { rows.clone() - rows.mean_dim(1) } else { rows };
        let deviation = ((rows.clone() * rows.clone()).mean_dim(1) + eps).sqrt();
        return Ok((rows / deviation * held(ctx, weight, extent)?.unsqueeze()).reshape(shape));
    };
    let (op, handle, x, weight) = Handle::begin(ctx, x, weight, extent)?;
    let x = Values::of(x);
    let y = cpu.norm(Norm { weight: &Values::of(weight), eps, centered }, &x);
    Ok(op.finish(host::tensor(y, shape), move |gradient| {
        let norm = Norm { weight: &Values::of(handle.values()?), eps, centered };
        let gradients = cpu.norm_backward(norm, &x, &Values::of(gradient));
        handle.add(move || host::flat(gradients.weight));
        Ok([Some(host::tensor(gradients.input, shape))])
    }))
}
