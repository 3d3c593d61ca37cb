use burn::Tensor;
use burn::tensor::DType;

use crate::engine::GradientPlacement;
use crate::ops::linear::{Input, Weight};
use crate::{Axis, Context, Param, Result, Split, ops};

/// Scores over the vocabulary for each token. Under tensor parallelism no rank holds all of them.
///
/// Those of [`Embedding::logits`](crate::nn::Embedding::logits) are not computed until they are used, so that
/// cross-entropy can take them in blocks and keep none.
#[derive(Clone, Debug)]
pub struct Logits(pub(crate) Scores);

#[derive(Clone, Debug)]
pub(crate) enum Scores {
    Computed(Split),
    Projected(Projection),
}

/// The product of `input` with every row of `table`, perhaps under a soft cap.
#[derive(Clone, Debug)]
pub(crate) struct Projection {
    pub input: Tensor<3>,
    pub table: Param,
    pub cap: Option<f32>,
}

/// Cross-entropy for each token, `[batch, seq]`. Both tensors are zero where the target is masked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CrossEntropy {
    /// The negative log-probability of the target.
    pub loss: Tensor<2>,
    /// The logarithm of the softmax's denominator, whose square is the z-loss.
    pub log_sum_exp: Tensor<2>,
}

impl From<Split> for Logits {
    fn from(scores: Split) -> Self {
        Self(Scores::Computed(scores))
    }
}

fn capped(scores: Split, cap: f32) -> Result<Split> {
    scores.apply(|x| Ok((x / cap).tanh() * cap))
}

impl Scores {
    pub(crate) fn axis(&self) -> Axis {
        match self {
            Self::Computed(split) => split.axis,
            Self::Projected(projection) => projection.table.axes()[0],
        }
    }

    pub(crate) fn token_shape(&self) -> [usize; 2] {
        let (Self::Computed(Split { tensor, .. })
        | Self::Projected(Projection { input: tensor, .. })) = self;
        [tensor.dims()[0], tensor.dims()[1]]
    }

    /// Those of the last position alone.
    pub(crate) fn last(mut self) -> Self {
        let (Self::Computed(Split { tensor, .. })
        | Self::Projected(Projection { input: tensor, .. })) = &mut self;
        *tensor = tensor.clone().narrow(1, tensor.dims()[1] - 1, 1);
        self
    }

    /// The logits in `f32`.
    pub(crate) fn computed(self, ctx: &Context) -> Result<Split> {
        let axis = self.axis();
        match self {
            Self::Computed(split) => Ok(split.widened()),
            Self::Projected(Projection { input, table, cap }) => {
                let weight = Weight {
                    param: &table,
                    input_first: false,
                    placement: GradientPlacement::Partial,
                };
                let tensor = Input::new(ctx, input).times(ctx, weight, DType::F32)?;
                cap.into_iter().try_fold(Split { tensor, axis }, capped)
            }
        }
    }
}

impl Logits {
    /// `cap * tanh(logits / cap)`.
    pub fn soft_cap(self, cap: f32, ctx: &Context) -> Result<Self> {
        match self.0 {
            Scores::Projected(projection @ Projection { cap: None, .. }) => {
                Ok(Self(Scores::Projected(Projection {
                    cap: Some(cap),
                    ..projection
                })))
            }
            scores => capped(scores.computed(ctx)?, cap).map(Self::from),
        }
    }

    /// Cross-entropy against the batch's targets.
    pub fn cross_entropy(self, ctx: &Context) -> Result<CrossEntropy> {
        self.against_targets(ctx, false)
    }

    /// `is_plain` promises that the result is the model's whole loss, unchanged.
    pub(crate) fn against_targets(self, ctx: &Context, is_plain: bool) -> Result<CrossEntropy> {
        let [log_sum_exp, target] = ops::loss::log_sum_exp_and_target(ctx, self.0, is_plain)?;
        let mask = ctx.target_mask();
        Ok(CrossEntropy {
            loss: (log_sum_exp.clone() - target) * mask.clone(),
            log_sum_exp: log_sum_exp * mask,
        })
    }

    /// The scores, for a loss of your own. They are then kept for the backward pass.
    pub fn into_split(self, ctx: &Context) -> Result<Split> {
        self.0.computed(ctx)
    }
}

impl CrossEntropy {
    /// Multiplies each token's loss by its weight, `[batch, seq]`. The divisor stays the number of targets.
    #[must_use]
    pub fn weighted(self, weights: Tensor<2>) -> Self {
        Self {
            loss: self.loss * weights,
            ..self
        }
    }
}
