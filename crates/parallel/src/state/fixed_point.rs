//! How an exact run rounds gradients to integers.
//!
//! A *contribution* is the gradient from one use of a weight by one sequence. It is rounded to a multiple of 2^-48, and
//! added in 64 bits, which span ±32,768. The scale is a constant, so no checkpoint has to hold it.
//!
//! Whether a sum overflows must not depend on the layout either. So the range is dealt out beforehand: equally among the
//! sequences, the ranks that divide a sequence, and the parts that use the weight. Within a part, the `k`-th use gets
//! `1 / (k·(k + 1))` of the part's share, and those add up to less than one. A contribution beyond its share fails the step.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::kernels::{FixedSum, Kernels, Quantization};
use ashloom_core::{Param, host};
use burn::Tensor;
use burn::tensor::Device;

use crate::error::Result;
use crate::plan::Plan;

const GRADIENT_SCALE: f32 = (1u64 << 48) as f32;
/// What a balancing bias has in place of a gradient is a count of tokens, which needs more range and less precision.
const COUNT_SCALE: f32 = (1u64 << 16) as f32;
/// A little under 2^63, to leave room for rounding.
const RANGE: f64 = 0.999 * (1u64 << 63) as f64;

/// The state of one step's sums.
pub(crate) struct FixedPoint {
    kernels: Arc<dyn Kernels>,
    /// By parameter, with the limit for all its uses in one part together.
    quantizations: Vec<Quantization>,
    /// How often the part that runs has used each parameter.
    uses: BTreeMap<usize, u32>,
    /// One value, which is 1 if any contribution was out of range. It is `None` only while a kernel has it.
    overflow: Option<Tensor<1>>,
}

impl FixedPoint {
    /// For a global batch of this many `sequences`.
    pub(crate) fn new(
        plan: &Plan,
        kernels: Arc<dyn Kernels>,
        sequences: u64,
        device: &Device,
    ) -> Self {
        let model = &plan.model;
        let mut parts_using = vec![0u32; model.params().len()];
        for &param in model.parts().iter().flat_map(|part| part.params()) {
            parts_using[param] += 1;
        }

        let per_sequence = RANGE / sequences as f64 / (plan.layout.cp * plan.layout.tp) as f64;
        let quantization = |(param, parts): (&Param, u32)| Quantization {
            scale: Self::scale_of(param),
            limit: (per_sequence / f64::from(parts.max(1))) as f32,
        };
        Self {
            kernels,
            quantizations: model
                .params()
                .iter()
                .zip(parts_using)
                .map(quantization)
                .collect(),
            uses: BTreeMap::new(),
            overflow: Some(host::zeros(1, device)),
        }
    }

    /// The integer that stands for 1 in the gradient of `param`.
    pub(crate) fn scale_of(param: &Param) -> f32 {
        match param.balancing_rate() {
            Some(_) => COUNT_SCALE,
            None => GRADIENT_SCALE,
        }
    }

    /// The `words` of the gradient of `param` so far, with `contribution` added.
    pub(super) fn add(
        &mut self,
        param: usize,
        words: Option<Tensor<1>>,
        contribution: Tensor<1>,
    ) -> Result<Option<Tensor<1>>> {
        let uses = self.uses.entry(param).or_default();
        *uses += 1;
        let mut how = self.quantizations[param];
        how.limit /= *uses as f32 * (*uses + 1) as f32;

        let overflow = self
            .overflow
            .take()
            .unwrap_or_else(|| Tensor::ones([1], &contribution.device()));
        let sum = self
            .kernels
            .add_quantized(FixedSum { words, overflow }, contribution, how)?;
        self.overflow = Some(sum.overflow);
        Ok(sum.words)
    }

    pub(super) fn end_part(&mut self) {
        self.uses.clear();
    }

    pub(super) fn overflow(&self) -> Option<Tensor<1>> {
        self.overflow.clone()
    }
}
