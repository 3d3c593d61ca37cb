//! AdamW in one pass over its four arrays.

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::even_task_len;
use crate::simd::{Vector, offsets, vectorized};

/// A moment that only decays would stay subnormal for ever, which is very slow on x86; below this it becomes zero.
const SMALLEST_MOMENT: f32 = 1e-32;

/// The scalars of one AdamW update.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    /// Multiplies the gradient first: the clipping factor.
    pub grad_scale: f32,
    /// The decay rates of the two moments.
    pub betas: [f64; 2],
    /// Added to the denominator.
    pub eps: f32,
    /// Multiplies the weight first: `1 - lr * weight_decay`.
    pub decay: f32,
    /// `lr / (1 - beta1^t)`.
    pub step_size: f32,
    /// `1 / sqrt(1 - beta2^t)`.
    pub root_correction: f32,
}

impl Cpu {
    /// Updates `weight` and its two moments in place.
    pub fn adamw(
        self,
        step: AdamWStep,
        weight: &mut [f32],
        grad: &[f32],
        first: &mut [f32],
        second: &mut [f32],
    ) {
        assert!([weight.len(), first.len(), second.len()] == [grad.len(); 3]);
        let [keep_first, keep_second] = step.betas.map(|beta| beta as f32);
        let [add_first, add_second] = step.betas.map(|beta| (1.0 - beta) as f32);
        let task_len = even_task_len(grad.len(), 1);
        let [weight, first, second] =
            [weight, first, second].map(|values| values.par_chunks_mut(task_len));
        let tasks = (weight, grad.par_chunks(task_len), first, second).into_par_iter();
        tasks.for_each(|(weight, grad, first, second)| {
            vectorized!(self, |V| for at in offsets(grad.len()) {
                let g = V::load(&grad[at..]) * V::splat(step.grad_scale);

                // m = β₁·m + (1 − β₁)·g, and v = β₂·v + (1 − β₂)·g².
                let old_m = V::load(&first[at..]);
                let old_v = V::load(&second[at..]);
                let m = old_m.mul_add(V::splat(keep_first), g * V::splat(add_first));
                let v = old_v.mul_add(V::splat(keep_second), g * g * V::splat(add_second));
                let smallest = V::splat(SMALLEST_MOMENT);
                let abs_m = m.max(V::zero() - m);
                m.zero_if_less(abs_m, smallest).store(&mut first[at..]);
                v.zero_if_less(v, smallest).store(&mut second[at..]);

                // w = decay·w − step_size · m / (√v · root_correction + eps).
                let root_v = v.sqrt();
                let denominator =
                    root_v.mul_add(V::splat(step.root_correction), V::splat(step.eps));
                let decayed = V::load(&weight[at..]) * V::splat(step.decay);
                let updated = (m / denominator).mul_add(V::splat(-step.step_size), decayed);
                updated.store(&mut weight[at..]);
            })
        });
    }
}
