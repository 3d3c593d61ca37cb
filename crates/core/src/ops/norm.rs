use ashloom_kernels::Norm;
use burn::Tensor;

use super::param::Handle;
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
    let (op, handle, x, weight) = Handle::begin(ctx, x, weight, extent)?;
    let (cpu, shape, width) = (ctx.cpu(), x.dims(), weight.dims()[0]);
    let rows_of = move |x: Tensor<3>| x.reshape([shape.iter().product::<usize>() / width, width]);
    let without_mean = move |rows: Tensor<2>| if centered { rows.clone() - rows.mean_dim(1) } else { rows };
    let normalized = move |x| {
        let rows = without_mean(rows_of(x));
        let deviation = (rows.clone().square().mean_dim(1) + eps).sqrt();
        (rows / deviation.clone(), deviation)
    };
    let y = match cpu {
        Some(cpu) => {
            host::tensor(cpu.norm(Norm { weight: &Values::of(weight), eps, centered }, &Values::of(x.clone())), shape)
        }
        None => (normalized(x.clone()).0 * weight.unsqueeze()).reshape(shape),
    };
    let kept = op.keep(ctx, x);
    Ok(op.finish(y, move |gradient| {
        let (x, weight) = (kept.restored(), handle.values()?);
        let (of_input, of_weight) = match cpu {
            Some(cpu) => {
                let norm = Norm { weight: &Values::of(weight), eps, centered };
                let gradients = cpu.norm_backward(norm, &Values::of(x), &Values::of(gradient));
                (host::tensor(gradients.input, shape), host::flat(gradients.weight))
            }
            None => {
                let ((normed, deviation), gradient) = (normalized(x), rows_of(gradient));
                let weighted = gradient.clone() * weight.unsqueeze();
                let along_x = (weighted.clone() * normed.clone()).mean_dim(1) * normed.clone();
                (
                    ((without_mean(weighted) - along_x) / deviation).reshape(shape),
                    (gradient * normed).sum_dim(0).reshape([width]),
                )
            }
        };
        handle.add(move || of_weight);
        Ok([Some(of_input)])
    }))
}
