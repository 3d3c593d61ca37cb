use burn::Tensor;

use crate::{Context, Result, Split, ops};

/// Scores over the vocabulary for each token. Under tensor parallelism no rank holds all of them.
#[derive(Clone, Debug)]
pub struct Logits(Split);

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
        Self(scores)
    }
}

impl Logits {
    /// `cap * tanh(logits / cap)`.
    pub fn soft_cap(self, cap: f32, ctx: &Context) -> Result<Self> {
        self.0.map(&[], ctx, move |x| (x / cap).tanh() * cap).map(Self)
    }

    /// Cross-entropy against the batch's targets.
    pub fn cross_entropy(self, ctx: &Context) -> Result<CrossEntropy> {
        let [log_sum_exp, target] = ops::loss::log_sum_exp_and_target(ctx, self.0)?;
        let mask = ctx.target_mask();
        Ok(CrossEntropy { loss: (log_sum_exp.clone() - target) * mask.clone(), log_sum_exp: log_sum_exp * mask })
    }

    /// The scores, for a loss of your own.
    pub fn into_split(self, _ctx: &Context) -> Result<Split> {
        Ok(self.0)
    }
}

impl CrossEntropy {
    /// Multiplies each token's loss by its weight, `[batch, seq]`. The divisor stays the number of targets.
    #[must_use]
    pub fn weighted(self, weights: Tensor<2>) -> Self {
        Self { loss: self.loss * weights, ..self }
    }
}
