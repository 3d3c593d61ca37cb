//! What a model's head returns, and the losses that follow from it.

use burn::Tensor;

use crate::logits_form::{LazyLogits, Logits};
use crate::ops::lazy_logits::soft_cap;
use crate::ops::loss::divergence::divergence;
use crate::ops::loss::loss_terms;
use crate::{Context, Result, Split};

impl From<Split> for Logits {
    fn from(scores: Split) -> Self {
        Self(LazyLogits::Computed(Box::new(scores)))
    }
}

impl Logits {
    /// `cap * tanh(logits / cap)`.
    pub fn soft_cap(self, cap: f32, ctx: &Context) -> Result<Self> {
        match self.0 {
            LazyLogits::Deferred(mut projection) if projection.soft_cap.is_none() => {
                projection.soft_cap = Some(cap);
                Ok(Self(LazyLogits::Deferred(projection)))
            }
            logits => {
                let capped = logits.compute(ctx)?.apply(|x| Ok(soft_cap(x, cap)))?;
                Ok(capped.into())
            }
        }
    }

    /// Cross-entropy against the batch's targets. Along an axis other than `vocab` the logits score
    /// classes, and each target is the number of one.
    #[doc(alias = "vocab_parallel_cross_entropy")]
    pub fn cross_entropy(self, ctx: &Context) -> Result<CrossEntropy> {
        self.against_targets(ctx, 0, false)
    }

    /// Cross-entropy against the targets `ahead` positions later, for a head that predicts several
    /// tokens. It is zero where that is past the end of the document.
    #[doc(alias = "multi_token_prediction", alias = "mtp")]
    pub fn cross_entropy_ahead(self, ahead: usize, ctx: &Context) -> Result<CrossEntropy> {
        self.against_targets(ctx, ahead, false)
    }

    /// `is_whole_loss` promises that the result becomes the model's loss, unchanged.
    pub(crate) fn against_targets(
        self,
        ctx: &Context,
        ahead: usize,
        is_whole_loss: bool,
    ) -> Result<CrossEntropy> {
        let terms = loss_terms(ctx, self.0, ahead, is_whole_loss)?;
        let mask = ctx.target_mask_ahead(ahead);
        Ok(CrossEntropy {
            loss: (terms.log_sum_exp.clone() - terms.target_logit) * mask.clone(),
            log_sum_exp: terms.log_sum_exp * mask,
        })
    }

    /// Each token's Kullback-Leibler divergence from a `teacher`'s distribution to that of these logits,
    /// `[batch, seq]`, with both divided by `temperature`. No gradient flows to the teacher.
    ///
    /// ```text
    /// Σ softmax(teacher / T) · (log_softmax(teacher / T) − log_softmax(self / T))
    /// ```
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) unless both logits cover every token and the same
    /// number of classes, cut in the same way by the layout.
    #[doc(alias = "kl_div", alias = "distillation")]
    pub fn kl_divergence(
        self,
        teacher: Self,
        temperature: f32,
        ctx: &Context,
    ) -> Result<Tensor<2>> {
        divergence(ctx, self.0, teacher.0, temperature)
    }

    /// The logits themselves, for a loss of your own. They are then saved for the backward pass.
    pub fn into_split(self, ctx: &Context) -> Result<Split> {
        self.0.compute(ctx)
    }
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

impl CrossEntropy {
    /// Multiplies each token's loss by its weight, `[batch, seq]`. The divisor stays the number of
    /// targets.
    #[must_use]
    pub fn weighted(self, weights: Tensor<2>) -> Self {
        Self {
            loss: self.loss * weights,
            ..self
        }
    }
}
