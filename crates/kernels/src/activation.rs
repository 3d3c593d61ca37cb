//! SiLU, SwiGLU and GELU.

use std::ops::Range;

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{Unwritten, even_task_len, for_rows, map_vectors, new_rows};
use crate::simd::{LANES, Vector, offsets, vectorized};

/// `tanh`-GELU is `x * sigmoid(LINEAR * x + CUBIC * x³)`.
const LINEAR: f32 = 2.0 * 0.797_884_6;
const CUBIC: f32 = LINEAR * 0.044_715;

#[inline(always)]
fn gelu_gate<V: Vector>(x: V) -> V {
    (x * (x * x).mul_add(V::splat(CUBIC), V::splat(LINEAR))).sigmoid()
}

/// The standard normal distribution's cumulative probability and its density. The first is formula 26.2.17 of
/// Abramowitz and Stegun, which errs by less than 7.5e-8.
#[inline(always)]
fn normal_cdf_and_density<V: Vector>(x: V) -> [V; 2] {
    const COEFFICIENTS: [f32; 5] = [
        1.330_274_5,
        -1.821_255_9,
        1.781_477_9,
        -0.356_563_78,
        0.319_381_53,
    ];
    let one = V::splat(1.0);
    let density = (x * x * V::splat(-0.5)).exp() * V::splat(0.398_942_3);

    let t = one / x.max(V::zero() - x).mul_add(V::splat(0.231_641_9), one);
    let mut series = V::zero();
    for coefficient in COEFFICIENTS {
        series = (series + V::splat(coefficient)) * t;
    }
    let tail = density * series;
    [
        tail + (one - tail - tail).zero_if_less(x, V::zero()),
        density,
    ]
}

/// gpt-oss's activation: `gate * sigmoid(alpha * gate) * (up + 1)`, where `gate` is clamped to at most
/// `limit`, and `up` to within `limit` of zero.
#[derive(Clone, Copy, Debug)]
pub struct ClampedSwiglu {
    /// The sigmoid's slope.
    pub alpha: f32,
    /// The bound.
    pub limit: f32,
}

impl ClampedSwiglu {
    #[inline(always)]
    fn clamp<V: Vector>(self, [gate, up]: [V; 2]) -> [V; 2] {
        let limit = V::splat(self.limit);
        [limit.min(gate), limit.min(V::splat(-self.limit).max(up))]
    }
}

/// The first and the second values of up to 16 pairs.
#[inline(always)]
fn load_pairs<V: Vector>(values: &[f32]) -> [V; 2] {
    let mut padded = [0.0; 2 * LANES];
    match values.first_chunk() {
        Some(whole) => padded = *whole,
        None => padded[..values.len()].copy_from_slice(values),
    }
    let mut firsts = [0.0; LANES];
    let mut seconds = [0.0; LANES];
    for lane in 0..LANES {
        firsts[lane] = padded[2 * lane];
        seconds[lane] = padded[2 * lane + 1];
    }
    [V::from_array(firsts), V::from_array(seconds)]
}

/// The inverse of [`load_pairs`].
#[inline(always)]
fn store_pairs<V: Vector>(firsts: V, seconds: V, to: &mut [f32]) {
    let firsts = firsts.to_array();
    let seconds = seconds.to_array();
    let mut pairs = [0.0; 2 * LANES];
    for lane in 0..LANES {
        pairs[2 * lane] = firsts[lane];
        pairs[2 * lane + 1] = seconds[lane];
    }
    match to.first_chunk_mut() {
        Some(whole) => *whole = pairs,
        None => to.copy_from_slice(&pairs[..to.len()]),
    }
}

impl Cpu {
    /// `x * sigmoid(x)`.
    pub fn silu(self, x: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; x| x * x.sigmoid())
    }

    /// The gradient of [`Cpu::silu`].
    pub fn silu_backward(self, x: &[f32], grad: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; x, grad| {
            let one = V::splat(1.0);
            let sigmoid = x.sigmoid();
            grad * sigmoid * x.mul_add(one - sigmoid, one)
        })
    }

    /// One value for each pair of a gate and an up value.
    pub fn clamped_swiglu(self, spec: ClampedSwiglu, pairs: &[f32]) -> Vec<f32> {
        let task = |range: Range<usize>, out: &mut [Unwritten]| {
            let pairs = &pairs[2 * range.start..2 * range.end];
            vectorized!(self, |V| for at in offsets(out.len()) {
                let [gate, up] = spec.clamp(load_pairs::<V>(&pairs[2 * at..]));
                let gated = gate * (gate * V::splat(spec.alpha)).sigmoid();
                gated.mul_add(up, gated).store(&mut out[at..]);
            })
        };
        // SAFETY: the loop stores to every offset of its part.
        unsafe { new_rows(pairs.len() / 2, 1, task).0 }
    }

    /// Replaces `pairs` by their gradients.
    pub fn clamped_swiglu_backward(self, spec: ClampedSwiglu, pairs: &mut [f32], grad: &[f32]) {
        assert_eq!(pairs.len(), 2 * grad.len());
        for_rows(pairs, 2, |range, pairs| {
            let grad = &grad[range];
            vectorized!(self, |V| for at in offsets(grad.len()) {
                let [raw_gate, raw_up] = load_pairs::<V>(&pairs[2 * at..]);
                let [gate, up] = spec.clamp([raw_gate, raw_up]);
                let one = V::splat(1.0);
                let scaled = gate * V::splat(spec.alpha);
                let sigmoid = scaled.sigmoid();
                let gated_grad = V::load(&grad[at..]) * sigmoid;
                let grad_gate = gated_grad * (up + one) * scaled.mul_add(one - sigmoid, one);
                let grad_up = gated_grad * gate;

                // A value that was clamped has no gradient.
                store_pairs(
                    grad_gate.zero_if_less(gate, raw_gate),
                    grad_up.zero_if_less(up, raw_up).zero_if_less(raw_up, up),
                    &mut pairs[2 * at..],
                );
            })
        });
    }

    /// `silu(gate) * up`.
    pub fn swiglu(self, gate: &[f32], up: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; gate, up| gate * gate.sigmoid() * up)
    }

    /// Replaces `gate` and `up` by their gradients.
    pub fn swiglu_backward(self, gate: &mut [f32], up: &mut [f32], grad: &[f32]) {
        assert!(gate.len() == grad.len() && up.len() == grad.len());
        let task_len = even_task_len(grad.len(), 1);
        let tasks = (
            gate.par_chunks_mut(task_len),
            up.par_chunks_mut(task_len),
            grad.par_chunks(task_len),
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

    /// `x` times the standard normal distribution's cumulative probability at `x`.
    pub fn exact_gelu(self, x: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; x| x * normal_cdf_and_density(x)[0])
    }

    /// The gradient of [`Cpu::exact_gelu`].
    pub fn exact_gelu_backward(self, x: &[f32], grad: &[f32]) -> Vec<f32> {
        map_vectors!(self, |V; x, grad| {
            let [cdf, density] = normal_cdf_and_density(x);
            grad * x.mul_add(density, cdf)
        })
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
