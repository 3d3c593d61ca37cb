//! Logits that may not have been computed yet.
//!
//! The logits are often the largest tensor of a step. Deferring the output layer's product lets
//! cross-entropy compute them a block of tokens at a time.

use burn::Tensor;
use burn::tensor::DType;

use super::linear::{LinearInput, Weight};
use crate::pass::GradientPlacement;
use crate::{Axis, Context, Param, Result, Split};

#[derive(Clone, Debug)]
pub(crate) enum LazyLogits {
    Computed(Split),
    Deferred(Projection),
}

/// The product `input · tableᵀ`, perhaps under a soft cap.
#[derive(Clone, Debug)]
pub(crate) struct Projection {
    /// `[batch, seq, embed]`.
    pub input: Tensor<3>,
    /// `[vocab, embed]`.
    pub table: Param,
    pub soft_cap: Option<f32>,
}

impl LazyLogits {
    /// The axis of the vocabulary.
    pub(crate) fn axis(&self) -> Axis {
        match self {
            Self::Computed(split) => split.axis,
            Self::Deferred(projection) => projection.table.axes()[0],
        }
    }

    /// `[batch, seq]`.
    pub(crate) fn token_shape(&self) -> [usize; 2] {
        let [batch, seq, _] = match self {
            Self::Computed(split) => split.tensor.dims(),
            Self::Deferred(projection) => projection.input.dims(),
        };
        [batch, seq]
    }

    /// The logits of the last position alone.
    pub(crate) fn last_position(mut self) -> Self {
        let tensor = match &mut self {
            Self::Computed(split) => &mut split.tensor,
            Self::Deferred(projection) => &mut projection.input,
        };
        let seq = tensor.dims()[1];
        *tensor = tensor.clone().narrow(1, seq - 1, 1);
        self
    }

    /// This rank's shard of the logits, in `f32`.
    pub(crate) fn compute(self, ctx: &Context) -> Result<Split> {
        let axis = self.axis();
        let projection = match self {
            Self::Computed(split) => return Ok(split.into_f32()),
            Self::Deferred(projection) => projection,
        };

        let weight = Weight {
            param: &projection.table,
            input_first: false,
            placement: GradientPlacement::Partial,
            groups: None,
        };
        let mut tensor = LinearInput::new(ctx, projection.input).matmul(ctx, weight, DType::F32)?;
        if let Some(cap) = projection.soft_cap {
            tensor = soft_cap(tensor, cap);
        }
        Ok(Split { tensor, axis })
    }
}

pub(crate) fn soft_cap<const D: usize>(logits: Tensor<D>, cap: f32) -> Tensor<D> {
    (logits / cap).tanh() * cap
}
