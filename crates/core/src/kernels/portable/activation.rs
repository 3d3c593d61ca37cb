//! SwiGLU and GELU.

use std::f64::consts::FRAC_2_PI;

use ashloom_kernels::ClampedSwiglu;
use burn::Tensor;
use burn::tensor::activation::sigmoid;

use crate::host::{cast, widen};

const GELU_CUBIC: f64 = 0.044_715;

pub fn swiglu(gate: Tensor<3>, up: Tensor<3>) -> Tensor<3> {
    let dtype = gate.dtype();
    let gate = widen(gate);
    cast(sigmoid(gate.clone()) * gate * widen(up), dtype)
}

pub fn swiglu_backward(gate: Tensor<3>, up: Tensor<3>, grad_output: Tensor<3>) -> [Tensor<3>; 2] {
    let dtype = gate.dtype();
    let gate = widen(gate);
    let sigmoid = sigmoid(gate.clone());
    let gated_grad = widen(grad_output) * sigmoid.clone();
    let grad_gate = gated_grad.clone() * widen(up) * (gate.clone() * (1.0 - sigmoid) + 1.0);
    let grad_up = gated_grad * gate;
    [cast(grad_gate, dtype), cast(grad_up, dtype)]
}

/// The gates and the up values of `pairs`, each `[values, 1]` in `f32`.
fn unpaired(pairs: Tensor<3>) -> [Tensor<2>; 2] {
    let pairs = widen(pairs).reshape([-1, 2]);
    [pairs.clone().narrow(1, 0, 1), pairs.narrow(1, 1, 1)]
}

pub fn clamped_swiglu(spec: ClampedSwiglu, pairs: Tensor<3>) -> Tensor<3> {
    let dtype = pairs.dtype();
    let [batch, seq, width] = pairs.dims();
    let [gate, up] = unpaired(pairs);
    let gate = gate.clamp_max(spec.limit);
    let up = up.clamp(-spec.limit, spec.limit);
    let output = sigmoid(gate.clone() * spec.alpha) * gate * (up + 1.0);
    cast(output.reshape([batch, seq, width / 2]), dtype)
}

pub fn clamped_swiglu_backward(
    spec: ClampedSwiglu,
    pairs: Tensor<3>,
    grad_output: Tensor<3>,
) -> Tensor<3> {
    let dtype = pairs.dtype();
    let shape = pairs.dims();
    let [raw_gate, raw_up] = unpaired(pairs);
    let gate = raw_gate.clone().clamp_max(spec.limit);
    let up = raw_up.clone().clamp(-spec.limit, spec.limit);

    let scaled = gate.clone() * spec.alpha;
    let sigmoid = sigmoid(scaled.clone());
    let gated_grad = widen(grad_output).reshape([-1, 1]) * sigmoid.clone();
    let grad_gate: Tensor<2> = gated_grad.clone() * (up + 1.0) * (scaled * (1.0 - sigmoid) + 1.0);
    let grad_up = gated_grad * gate;

    // A value that was clamped has no gradient.
    let grad_gate = grad_gate.mask_fill(raw_gate.greater_elem(spec.limit), 0.0);
    let grad_up = grad_up.mask_fill(raw_up.abs().greater_elem(spec.limit), 0.0);
    cast(
        Tensor::cat(vec![grad_gate, grad_up], 1).reshape(shape),
        dtype,
    )
}

/// `(1 + tanh(z)) / 2` is `sigmoid(2z)`, which unlike some GPUs' `tanh` is safe for any `z`.
fn gelu_gate(x: &Tensor<3>) -> Tensor<3> {
    sigmoid((x.clone().square() * GELU_CUBIC + 1.0) * x.clone() * (2.0 * FRAC_2_PI.sqrt()))
}

pub fn gelu(x: Tensor<3>) -> Tensor<3> {
    let dtype = x.dtype();
    let x = widen(x);
    cast(gelu_gate(&x) * x, dtype)
}

pub fn gelu_backward(x: Tensor<3>, grad_output: Tensor<3>) -> Tensor<3> {
    let dtype = x.dtype();
    let x = widen(x);
    let gate = gelu_gate(&x);
    let inner_slope = (x.clone().square() * (3.0 * GELU_CUBIC) + 1.0) * (2.0 * FRAC_2_PI.sqrt());
    let slope = gate.clone() * (x * inner_slope * (1.0 - gate) + 1.0);
    cast(widen(grad_output) * slope, dtype)
}

fn normal_cdf(x: &Tensor<3>) -> Tensor<3> {
    ((x.clone() * std::f64::consts::FRAC_1_SQRT_2).erf() + 1.0) * 0.5
}

pub fn exact_gelu(x: Tensor<3>) -> Tensor<3> {
    let dtype = x.dtype();
    let x = widen(x);
    cast(normal_cdf(&x) * x, dtype)
}

pub fn exact_gelu_backward(x: Tensor<3>, grad_output: Tensor<3>) -> Tensor<3> {
    let dtype = x.dtype();
    let x = widen(x);
    let density = (x.clone().square() * -0.5).exp() * (0.5 * FRAC_2_PI.sqrt());
    cast(widen(grad_output) * (normal_cdf(&x) + x * density), dtype)
}
