use ashloom_kernels::AdamWStep;

use crate::engine::host::Values;
use crate::{Error, Result, Update, Updated};

pub(crate) fn adamw(update: Update, betas: [f64; 2], eps: f64) -> Result<Updated> {
    let Update { param, weight, gradient, state, count, lr, weight_decay } = update;
    let Ok([first, second]) = <[_; 2]>::try_from(state) else {
        return Err(Error::Model(format!("AdamW needs two tensors of state for `{}`", param.path())));
    };
    let [first_correction, second_correction] = betas.map(|beta| 1.0 - beta.powf(count as f64));
    let step = AdamWStep {
        grad_scale: gradient.scale,
        betas,
        eps: eps as f32,
        decay: (1.0 - lr * weight_decay) as f32,
        step_size: (lr / first_correction) as f32,
        root_correction: second_correction.sqrt().recip() as f32,
    };
    let Some(cpu) = gradient.kernels else {
        let gradient = gradient.into_tensor();
        let first = first * betas[0] + gradient.clone() * (1.0 - betas[0]);
        let second = second * betas[1] + gradient.clone() * gradient * (1.0 - betas[1]);
        let change = first.clone() / (second.clone().sqrt() * step.root_correction + step.eps) * step.step_size;
        return Ok((weight * step.decay - change, vec![first, second]));
    };
    let [mut weight, mut first, mut second] = [weight, first, second].map(Values::of);
    cpu.adamw(step, weight.make_mut(), &Values::of(gradient.values), first.make_mut(), second.make_mut());
    Ok((weight.into_tensor(), vec![first.into_tensor(), second.into_tensor()]))
}
