//! Kernels that take several flat tensors in one launch: AdamW, the gradient norm, and the cast of weights.
//!
//! Each tensor is cut into chunks, and the cubes of a launch are dealt out to the chunks of its tensors in order.

use burn::backend::cubecl::dtype_to_elem_type;
use burn::tensor::DType;
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, CUBE_UNITS, Gpu, full_cube, grid};
use super::reduce::cube_sum;
use crate::Result;
use crate::kernels::spec::{AdamWState, AdamWUpdate, SumsOfSquares};

/// The most tensors in a launch. A kernel is compiled for each number of them.
const MOST_TENSORS: usize = 8;
/// The values that a cube updates or casts.
const CHUNK: usize = 8 * CUBE_UNITS;
/// The values whose squares a cube sums. The host reads one partial sum for each such chunk.
const SUM_CHUNK: usize = if cfg!(test) { 2 } else { 128 } * CUBE_UNITS;

/// Where this unit's values start in a tensor whose first chunk belongs to `first_cube`; `len` if it has none there.
#[cube]
fn first_value(first_cube: usize, len: usize, #[comptime] chunk: usize) -> usize {
    let is_own = CUBE_POS >= first_cube && CUBE_POS - first_cube <= (len - 1) / chunk;
    select(
        is_own,
        (CUBE_POS - first_cube) * chunk + UNIT_POS as usize,
        len,
    )
}

#[derive(CubeLaunch, CubeType)]
struct AdamWTensor {
    grad: Box<[f32]>,
    weight: Box<[f32]>,
    exp_avg: Box<[f32]>,
    exp_avg_sq: Box<[f32]>,
    first_cube: usize,
    grad_scale: f32,
    beta1: f32,
    beta2: f32,
    /// Subtracted in `f64`, since in `f32` most digits of the difference would be lost.
    one_minus_beta1: f32,
    one_minus_beta2: f32,
    eps: f32,
    decay: f32,
    step_size: f32,
    root_correction: f32,
}

#[cube(launch)]
fn adamw(tensors: &mut Sequence<AdamWTensor>) {
    #[unroll]
    for index in 0..tensors.len() {
        let tensor = tensors.index_mut(index);
        let len = tensor.grad.len();
        let mut at = first_value(tensor.first_cube, len, CHUNK);
        let end = at + (len - at.min(len)).min(CHUNK);
        while at < end {
            let grad = tensor.grad[at] * tensor.grad_scale;
            let exp_avg = tensor.exp_avg[at] * tensor.beta1 + grad * tensor.one_minus_beta1;
            let exp_avg_sq =
                tensor.exp_avg_sq[at] * tensor.beta2 + grad * grad * tensor.one_minus_beta2;
            let denominator = exp_avg_sq.sqrt() * tensor.root_correction + tensor.eps;
            let weight =
                tensor.weight[at] * tensor.decay - exp_avg / denominator * tensor.step_size;
            tensor.weight[at] = weight;
            tensor.exp_avg[at] = exp_avg;
            tensor.exp_avg_sq[at] = exp_avg_sq;
            at += CUBE_UNITS;
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct SquaredTensor {
    values: Box<[f32]>,
    first_cube: usize,
}

/// Each of the first `cubes` cubes writes one partial sum, from `first_sum` on.
#[cube(launch)]
fn sum_of_squares(
    tensors: &Sequence<SquaredTensor>,
    partial_sums: &mut [f32],
    first_sum: usize,
    cubes: usize,
) {
    let mut sum = 0.0f32;
    #[unroll]
    for index in 0..tensors.len() {
        let tensor = tensors.index(index);
        let len = tensor.values.len();
        let mut at = first_value(tensor.first_cube, len, SUM_CHUNK);
        let end = at + (len - at.min(len)).min(SUM_CHUNK);
        while at < end {
            let value = tensor.values[at];
            sum += value * value;
            at += CUBE_UNITS;
        }
    }
    let total = cube_sum(sum, CUBE_UNITS);
    if UNIT_POS == 0 && CUBE_POS < cubes {
        partial_sums[first_sum + CUBE_POS] = total;
    }
}

#[derive(CubeLaunch, CubeType)]
struct CastTensor<F: Float> {
    values: Box<[f32]>,
    output: Box<[F]>,
    first_cube: usize,
}

#[cube(launch)]
fn cast_weights<F: Float>(tensors: &mut Sequence<CastTensor<F>>, #[define(F)] _dtype: ElemType) {
    #[unroll]
    for index in 0..tensors.len() {
        let tensor = tensors.index_mut(index);
        let len = tensor.values.len();
        let mut at = first_value(tensor.first_cube, len, CHUNK);
        let end = at + (len - at.min(len)).min(CHUNK);
        while at < end {
            tensor.output[at] = F::cast_from(tensor.values[at]);
            at += CUBE_UNITS;
        }
    }
}

impl Gpu {
    /// How many tensors with `buffers_each` buffers one launch can take.
    fn tensors_per_launch(&self, buffers_each: usize) -> usize {
        // One binding holds the scalars, and one may hold a result.
        let bindings = self
            .client
            .properties()
            .hardware
            .max_bindings
            .saturating_sub(2) as usize;
        (bindings / buffers_each).clamp(1, MOST_TENSORS)
    }

    pub(super) fn adamw(&self, updates: Vec<AdamWUpdate>) -> Result<Vec<AdamWState>> {
        let mut states = Vec::with_capacity(updates.len());
        let mut updates = updates.into_iter().peekable();
        while updates.peek().is_some() {
            let mut tensors = SequenceArg::new();
            let mut cubes = 0;
            for AdamWUpdate { step, grad, state } in
                updates.by_ref().take(self.tensors_per_launch(4))
            {
                let grad = Buffer::of(grad)?;
                let weight = Buffer::writable(state.weight)?;
                let exp_avg = Buffer::writable(state.exp_avg)?;
                let exp_avg_sq = Buffer::writable(state.exp_avg_sq)?;
                let [beta1, beta2] = step.betas;
                tensors.push(AdamWTensorLaunch::new(
                    grad.arg(),
                    weight.arg(),
                    exp_avg.arg(),
                    exp_avg_sq.arg(),
                    cubes,
                    step.grad_scale,
                    beta1 as f32,
                    beta2 as f32,
                    (1.0 - beta1) as f32,
                    (1.0 - beta2) as f32,
                    step.eps,
                    step.decay,
                    step.step_size,
                    step.root_correction,
                ));
                cubes += grad.count().div_ceil(CHUNK);
                states.push(AdamWState {
                    weight: weight.into_flat(),
                    exp_avg: exp_avg.into_flat(),
                    exp_avg_sq: exp_avg_sq.into_flat(),
                });
            }
            adamw::launch(&self.client, grid(cubes), full_cube(), tensors);
        }
        Ok(states)
    }

    pub(super) fn sums_of_squares(&self, tensors: Vec<Tensor<1>>) -> Result<SumsOfSquares> {
        if tensors.is_empty() {
            return Ok(SumsOfSquares::Known(Vec::new()));
        }
        let buffers = tensors
            .into_iter()
            .map(Buffer::of)
            .collect::<Result<Vec<_>>>()?;
        let counts: Vec<usize> = buffers
            .iter()
            .map(|buffer| buffer.count().div_ceil(SUM_CHUNK))
            .collect();
        let partial_sums = self.empty(counts.iter().sum(), DType::F32)?;
        let mut first_sum = 0;
        for group in buffers.chunks(self.tensors_per_launch(1)) {
            let mut tensors = SequenceArg::new();
            let mut cubes = 0;
            for values in group {
                tensors.push(SquaredTensorLaunch::new(values.arg(), cubes));
                cubes += values.count().div_ceil(SUM_CHUNK);
            }
            sum_of_squares::launch(
                &self.client,
                grid(cubes),
                full_cube(),
                tensors,
                partial_sums.arg(),
                first_sum,
                cubes,
            );
            first_sum += cubes;
        }
        Ok(SumsOfSquares::OnDevice {
            partial_sums: partial_sums.into_flat(),
            counts,
        })
    }

    pub(super) fn cast_weights(
        &self,
        weights: Vec<Tensor<1>>,
        dtype: DType,
    ) -> Result<Vec<Tensor<1>>> {
        let mut outputs = Vec::with_capacity(weights.len());
        for group in weights.chunks(self.tensors_per_launch(2)) {
            let mut tensors = SequenceArg::new();
            let mut cubes = 0;
            for weight in group {
                let values = Buffer::of(weight.clone())?;
                let output = self.empty(values.count(), dtype)?;
                tensors.push(CastTensorLaunch::new(values.arg(), output.arg(), cubes));
                cubes += values.count().div_ceil(CHUNK);
                outputs.push(output.into_flat());
            }
            cast_weights::launch(
                &self.client,
                grid(cubes),
                full_cube(),
                tensors,
                dtype_to_elem_type(dtype),
            );
        }
        Ok(outputs)
    }
}
