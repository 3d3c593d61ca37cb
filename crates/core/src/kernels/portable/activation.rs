//! SwiGLU and GELU.

use std::f64::consts::FRAC_2_PI;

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
