use burn::Tensor;
use burn::tensor::activation;

use super::custom::Op;
use crate::Context;
use crate::engine::host::{self, Values};

pub(crate) fn swiglu(ctx: &Context, gate: Tensor<3>, up: Tensor<3>) -> Tensor<3> {
    let Some(cpu) = ctx.cpu() else { return activation::silu(gate) * up };
    let shape = gate.dims();
    let (op, inputs) = Op::begin([gate, up], None);
    let [mut gate, mut up] = inputs.map(Values::of);
    op.finish(host::tensor(cpu.swiglu(&gate, &up), shape), move |gradient| {
        cpu.swiglu_backward(gate.make_mut(), up.make_mut(), &Values::of(gradient));
        Ok([gate, up].map(|gradient| Some(gradient.into_tensor())))
    })
}

pub(crate) fn gelu(ctx: &Context, x: Tensor<3>) -> Tensor<3> {
    let Some(cpu) = ctx.cpu() else {
        let inner = (x.clone() * x.clone() * x.clone() * 0.044_715 + x.clone()) * std::f64::consts::FRAC_2_PI.sqrt();
        return x * (inner.tanh() + 1.0) * 0.5;
    };
    let shape = x.dims();
    let (op, [x]) = Op::begin([x], None);
    let x = Values::of(x);
    op.finish(host::tensor(cpu.gelu(&x), shape), move |gradient| {
        Ok([Some(host::tensor(cpu.gelu_backward(&x, &Values::of(gradient)), shape))])
    })
}
