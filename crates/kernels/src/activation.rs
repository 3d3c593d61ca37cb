//! SwiGLU and GELU.

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{TASK_VALUES, map_vectors};
use crate::simd::{Vector, offsets, vectorized};

/// `tanh`-GELU is `x * sigmoid(LINEAR * x + CUBIC * x³)`.
const LINEAR: f32 = 2.0 * 0.797_884_6;
const CUBIC: f32 = LINEAR * 0.044_715;

#[inline(always)]
fn gelu_gate<V: Vector>(x: V) -> V {
    (x * (x * x).mul_add(V::splat(CUBIC), V::splat(LINEAR))).sigmoid()
}

impl Cpu {
    /// `silu(gate) * up`.
    pub fn swiglu(self, gate: &[f32], up: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; gate, up| gate * gate.sigmoid() * up)
    }

    /// Replaces `gate` and `up` by their gradients.
    pub fn swiglu_backward(self, gate: &mut [f32], up: &mut [f32], grad: &[f32]) {
        assert!(gate.len() == grad.len() && up.len() == grad.len());
        let tasks = (
            gate.par_chunks_mut(TASK_VALUES),
            up.par_chunks_mut(TASK_VALUES),
            grad.par_chunks(TASK_VALUES),
        );
        tasks.into_par_iter().for_each(|(gate, up, grad)| {
            vectorized!(self, |V| for at in offsets(grad.len()) {
                let g = V::load(&gate[at..]);
                let u = V::load(&up[at..]);
                let dy = V::load(&grad[at..]);
                let one = V::splat(1.0);
                let sigmoid = g.sigmoid();
                (dy * u * sigmoid * g.mul_add(one - sigmoid, one)).store(&mut gate[at..]);
                (dy * g * sigmoid).store(&mut up[at..]);
            })
        });
    }

    /// GELU in its `tanh` form.
    pub fn gelu(self, x: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; x| x * gelu_gate(x))
    }

    /// The gradient of [`Cpu::gelu`].
    pub fn gelu_backward(self, x: &[f32], grad: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; x, grad| {
            let one = V::splat(1.0);
            let gate = gelu_gate(x);
            let slope = (x * x).mul_add(V::splat(3.0 * CUBIC), V::splat(LINEAR));
            grad * gate * (x * slope).mul_add(one - gate, one)
        })
    }
}
