//! From logits to the two terms of cross-entropy, and back in place.

use burn::tensor::DType;
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid, grid_of_units, units_for_row, vector_size};
use super::reduce::{cube_max, cube_sum, sum_of_lanes};
use crate::Result;
use crate::kernels::spec::TokenLogits;

/// Stands for minus infinity, which would give NaN when it is subtracted from itself.
const NO_LOGIT: f32 = -1e30;

/// Vector `at` of a row, with [`NO_LOGIT`] in place of the padding after `vocab` columns.
#[cube]
fn without_padding<F: Float, N: Size>(
    stored: Vector<F, N>,
    at: usize,
    vocab: usize,
) -> Vector<f32, N> {
    let mut logits = Vector::<f32, N>::cast_from(stored);
    #[unroll]
    for lane in 0..logits.vector_size() {
        logits.insert(
            lane,
            select(
                at * logits.vector_size() + lane < vocab,
                logits.extract(lane),
                NO_LOGIT,
            ),
        );
    }
    logits
}

/// One cube reads each token's row once, and each unit keeps a running maximum and a sum relative to it.
#[cube(launch)]
fn loss_forward<F: Float, N: Size>(
    logits: &[Vector<F, N>],
    targets: &[i32],
    terms: &mut [f32],
    width: usize,
    vocab: usize,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    let tokens = targets.len();
    // Cubes beyond the last token repeat its work, so that all their units reach the barriers.
    let token = CUBE_POS.min(tokens - 1);
    let mut max = NO_LOGIT.runtime();
    let mut sum = 0.0f32;
    let mut target_logit = 0.0f32;
    let mut at = UNIT_POS as usize;
    while at < width {
        let values = without_padding::<F, N>(logits[token * width + at], at, vocab);
        let mut new_max = max;
        #[unroll]
        for lane in 0..values.vector_size() {
            new_max = new_max.max(values.extract(lane));
            let is_target = (at * values.vector_size() + lane) as i32 == targets[token];
            target_logit = select(is_target, values.extract(lane), target_logit);
        }
        sum = sum * (max - new_max).exp() + sum_of_lanes((values - Vector::new(new_max)).exp());
        max = new_max;
        at += units;
    }

    let row_max = cube_max(max, units);
    let row_sum = cube_sum(sum * (max - row_max).exp(), units);
    let target_logit = cube_sum(target_logit, units);
    if UNIT_POS == 0 && CUBE_POS < tokens {
        terms[token] = row_sum.ln() + row_max;
        terms[tokens + token] = target_logit;
    }
}

/// Replaces the logits with their gradient.
#[cube(launch)]
fn loss_backward<F: Float, N: Size>(
    logits: &mut [Vector<F, N>],
    targets: &[i32],
    terms: &[f32],
    grad_terms: &[f32],
    width: usize,
    vocab: usize,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < logits.len() {
        let token = ABSOLUTE_POS / width;
        let at = ABSOLUTE_POS % width;
        let values = without_padding::<F, N>(logits[ABSOLUTE_POS], at, vocab);
        let mut gradient =
            (values - Vector::new(terms[token])).exp() * Vector::new(grad_terms[token]);
        let grad_target = grad_terms[targets.len() + token];
        #[unroll]
        for lane in 0..values.vector_size() {
            let is_target = (at * values.vector_size() + lane) as i32 == targets[token];
            gradient.insert(
                lane,
                gradient.extract(lane) + select(is_target, grad_target, 0.0f32),
            );
        }
        logits[ABSOLUTE_POS] = Vector::cast_from(gradient);
    }
}

impl Gpu {
    pub(super) fn loss_terms(
        &self,
        TokenLogits {
            logits,
            vocab,
            targets,
        }: TokenLogits,
    ) -> Result<Tensor<2>> {
        let [tokens, columns] = logits.dims();
        let logits = Buffer::of(logits)?;
        let terms = self.empty(2 * tokens, DType::F32)?;
        let vector = vector_size(columns);
        let units = units_for_row(columns / vector);
        loss_forward::launch(
            &self.client,
            grid(tokens),
            CubeDim::new_1d(units as u32),
            vector,
            logits.arg(),
            Buffer::of_ints(targets)?.arg(),
            terms.arg(),
            columns / vector,
            vocab,
            units,
            logits.elem(),
        );
        Ok(terms.into_tensor([2, tokens]))
    }

    pub(super) fn loss_terms_backward(
        &self,
        TokenLogits {
            logits,
            vocab,
            targets,
        }: TokenLogits,
        terms: Tensor<2>,
        grad_terms: Tensor<2>,
    ) -> Result<Tensor<2>> {
        let shape @ [_, columns] = logits.dims();
        let logits = Buffer::writable(logits)?;
        let vector = vector_size(columns);
        loss_backward::launch(
            &self.client,
            grid_of_units(logits.count() / vector),
            full_cube(),
            vector,
            logits.arg(),
            Buffer::of_ints(targets)?.arg(),
            Buffer::of(terms)?.arg(),
            Buffer::of(grad_terms)?.arg(),
            columns / vector,
            vocab,
            logits.elem(),
        );
        Ok(logits.into_tensor(shape))
    }
}
