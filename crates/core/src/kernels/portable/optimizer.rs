//! The gradient norm and AdamW.

use burn::Tensor;

use crate::kernels::spec::{AdamWState, AdamWUpdate, SumsOfSquares};

pub fn sums_of_squares(tensors: Vec<Tensor<1>>) -> SumsOfSquares {
    if tensors.is_empty() {
        return SumsOfSquares::Known(Vec::new());
    }
    let counts = vec![1; tensors.len()];
    let sums = tensors
        .into_iter()
        .map(|tensor| tensor.square().sum())
        .collect();
    SumsOfSquares::OnDevice {
        partial_sums: Tensor::cat(sums, 0),
        counts,
    }
}

pub fn adamw(AdamWUpdate { step, grad, state }: AdamWUpdate) -> AdamWState {
    let [beta1, beta2] = step.betas;
    let grad = grad * step.grad_scale;
    let exp_avg = state.exp_avg * beta1 + grad.clone() * (1.0 - beta1);
    let exp_avg_sq = state.exp_avg_sq * beta2 + grad.clone() * grad * (1.0 - beta2);
    let denominator = exp_avg_sq.clone().sqrt() * step.root_correction + step.eps;
    let weight = state.weight * step.decay - exp_avg.clone() / denominator * step.step_size;
    AdamWState {
        weight,
        exp_avg,
        exp_avg_sq,
    }
}
