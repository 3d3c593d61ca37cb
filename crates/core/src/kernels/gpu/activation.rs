//! SwiGLU and GELU.

use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid_of_units, vector_size};
use crate::Result;

/// `2 · sqrt(2 / π)`.
const GELU_SCALE: f32 = 1.595_769_2;
const GELU_CUBIC: f32 = 0.044_715;

#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let one = Vector::new(1.0f32);
    // Shading languages leave an overflow undefined.
    one / (one + (-x).min(Vector::new(80.0f32)).exp())
}

/// `(1 + tanh(z)) / 2` is `sigmoid(2z)`.
#[cube]
fn gelu_gate<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    sigmoid((x * x * Vector::new(GELU_CUBIC) + Vector::new(1.0f32)) * x * Vector::new(GELU_SCALE))
}

#[cube(launch)]
fn swiglu_forward<F: Float, N: Size>(
    gate: &[Vector<F, N>],
    up: &[Vector<F, N>],
    output: &mut [Vector<F, N>],
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < output.len() {
        let gate = Vector::<f32, N>::cast_from(gate[ABSOLUTE_POS]);
        let up = Vector::<f32, N>::cast_from(up[ABSOLUTE_POS]);
        output[ABSOLUTE_POS] = Vector::cast_from(sigmoid(gate) * gate * up);
    }
}

#[cube(launch)]
fn swiglu_backward<F: Float, N: Size>(
    gate: &[Vector<F, N>],
    up: &[Vector<F, N>],
    grad_output: &[Vector<F, N>],
    grad_gate: &mut [Vector<F, N>],
    grad_up: &mut [Vector<F, N>],
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < grad_output.len() {
        let one = Vector::new(1.0f32);
        let gate = Vector::<f32, N>::cast_from(gate[ABSOLUTE_POS]);
        let up = Vector::<f32, N>::cast_from(up[ABSOLUTE_POS]);
        let open = sigmoid(gate);
        let gated_grad = Vector::<f32, N>::cast_from(grad_output[ABSOLUTE_POS]) * open;
        grad_gate[ABSOLUTE_POS] = Vector::cast_from(gated_grad * up * (gate * (one - open) + one));
        grad_up[ABSOLUTE_POS] = Vector::cast_from(gated_grad * gate);
    }
}

#[cube(launch)]
fn gelu_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    output: &mut [Vector<F, N>],
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < output.len() {
        let x = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        output[ABSOLUTE_POS] = Vector::cast_from(gelu_gate(x) * x);
    }
}

#[cube(launch)]
fn gelu_backward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    grad_output: &[Vector<F, N>],
    grad_x: &mut [Vector<F, N>],
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < grad_x.len() {
        let one = Vector::new(1.0f32);
        let x = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        let gate = gelu_gate(x);
        let inner_slope =
            (x * x * Vector::new(3.0f32 * GELU_CUBIC) + one) * Vector::new(GELU_SCALE);
        let slope = gate * (x * inner_slope * (one - gate) + one);
        grad_x[ABSOLUTE_POS] =
            Vector::cast_from(Vector::<f32, N>::cast_from(grad_output[ABSOLUTE_POS]) * slope);
    }
}

impl Gpu {
    pub(super) fn swiglu(&self, gate: Tensor<3>, up: Tensor<3>) -> Result<Tensor<3>> {
        let shape = gate.dims();
        let gate = Buffer::of(gate)?;
        let output = self.empty_like(&gate)?;
        let vector = vector_size(gate.count());
        swiglu_forward::launch(
            &self.client,
            grid_of_units(gate.count() / vector),
            full_cube(),
            vector,
            gate.arg(),
            Buffer::of(up)?.arg(),
            output.arg(),
            gate.elem(),
        );
        Ok(output.into_tensor(shape))
    }

    pub(super) fn swiglu_backward(
        &self,
        gate: Tensor<3>,
        up: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<[Tensor<3>; 2]> {
        let shape = gate.dims();
        let gate = Buffer::of(gate)?;
        let grad_gate = self.empty_like(&gate)?;
        let grad_up = self.empty_like(&gate)?;
        let vector = vector_size(gate.count());
        swiglu_backward::launch(
            &self.client,
            grid_of_units(gate.count() / vector),
            full_cube(),
            vector,
            gate.arg(),
            Buffer::of(up)?.arg(),
            Buffer::of(grad_output)?.arg(),
            grad_gate.arg(),
            grad_up.arg(),
            gate.elem(),
        );
        Ok([grad_gate.into_tensor(shape), grad_up.into_tensor(shape)])
    }

    pub(super) fn gelu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        let x = Buffer::of(x)?;
        let output = self.empty_like(&x)?;
        let vector = vector_size(x.count());
        let grid = grid_of_units(x.count() / vector);
        gelu_forward::launch(
            &self.client,
            grid,
            full_cube(),
            vector,
            x.arg(),
            output.arg(),
            x.elem(),
        );
        Ok(output.into_tensor(shape))
    }

    pub(super) fn gelu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        let x = Buffer::of(x)?;
        let grad_x = self.empty_like(&x)?;
        let vector = vector_size(x.count());
        gelu_backward::launch(
            &self.client,
            grid_of_units(x.count() / vector),
            full_cube(),
            vector,
            x.arg(),
            Buffer::of(grad_output)?.arg(),
            grad_x.arg(),
            x.elem(),
        );
        Ok(grad_x.into_tensor(shape))
    }
}
