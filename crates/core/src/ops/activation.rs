use std::f64::consts::FRAC_2_PI;

use burn::Tensor;
use burn::tensor::activation::sigmoid;

use super::custom::Op;
use crate::Context;
use crate::engine::host::{self, Values};

const CUBIC: f64 = 0.044_715;

pub(crate) fn swiglu(ctx: &Context, gate: Tensor<3>, up: Tensor<3>) -> Tensor<3> {
    let (cpu, shape, (op, [gate, up])) = (ctx.cpu(), gate.dims(), Op::begin([gate, up], None));
    let y = match cpu {
        Some(cpu) => host::tensor(cpu.swiglu(&Values::of(gate.clone()), &Values::of(up.clone())), shape),
        None => sigmoid(gate.clone()) * gate.clone() * up.clone(),
    };
    let kept = [gate, up].map(|x| op.keep(ctx, x));
    op.finish(y, move |gradient| {
        let [gate, up] = kept.map(|x| x.restored());
        let Some(cpu) = cpu else {
            let open = sigmoid(gate.clone());
            let through = gradient * open.clone();
            return Ok([through.clone() * up * (gate.clone() * (1.0 - open) + 1.0), through * gate].map(Some));
        };
        let [mut gate, mut up] = [gate, up].map(Values::of);
        cpu.swiglu_backward(gate.make_mut(), up.make_mut(), &Values::of(gradient));
        Ok([gate, up].map(|gradient| Some(gradient.into_tensor())))
    })
}

/// `(1 + tanh(z)) / 2` is `sigmoid(2z)`, which unlike some GPUs' `tanh` is safe for any `z`.
fn gelu_gate(x: &Tensor<3>) -> Tensor<3> {
    sigmoid((x.clone().square() * CUBIC + 1.0) * x.clone() * (2.0 * FRAC_2_PI.sqrt()))
}

pub(crate) fn gelu(ctx: &Context, x: Tensor<3>) -> Tensor<3> {
    let (cpu, shape, (op, [x])) = (ctx.cpu(), x.dims(), Op::begin([x], None));
    let y = cpu.map_or_else(|| gelu_gate(&x) * x.clone(), |cpu| host::tensor(cpu.gelu(&Values::of(x.clone())), shape));
    let kept = op.keep(ctx, x);
    op.finish(y, move |gradient| {
        let x = kept.restored();
        let Some(cpu) = cpu else {
            let (gate, slope) = (gelu_gate(&x), (x.clone().square() * (3.0 * CUBIC) + 1.0) * (2.0 * FRAC_2_PI.sqrt()));
            return Ok([Some(gradient * gate.clone() * (x * slope * (1.0 - gate) + 1.0))]);
        };
        Ok([Some(host::tensor(cpu.gelu_backward(&Values::of(x), &Values::of(gradient)), shape))])
    })
}
