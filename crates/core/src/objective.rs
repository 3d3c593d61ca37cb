//! A loss that is chosen by a run, and not by the model.

use burn::Tensor;

use crate::{Context, Logits, Result};

/// A loss for any model, which takes the place of its [`Head::loss`](crate::Head::loss). Preference tuning and
/// distillation are objectives.
///
/// # Example
/// Cross-entropy on only those tokens that the model predicts worse than a frozen one does:
///
/// ```
/// # use ashloom_core::{Context, Logits, Loss, Objective, Result};
/// struct CatchUp;
///
/// impl Objective for CatchUp {
///     fn loss(&self, logits: Logits, ctx: &Context) -> Result<Loss> {
///         let own = logits.cross_entropy(ctx)?.loss;
///         let frozen = ctx.frozen_logits()?.cross_entropy(ctx)?.loss;
///         Ok(Loss::PerToken((own - frozen).clamp_min(0.0)))
///     }
///
///     fn needs_frozen_model(&self) -> bool {
///         true
///     }
/// }
/// ```
#[doc(alias = "criterion", alias = "compute_loss")]
pub trait Objective: Send + Sync + 'static {
    /// The loss of the head's `logits`. `ctx` is the head's context.
    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Loss>;

    /// Return true if the loss reads [`Context::frozen_logits`]. Unless the run is given another frozen model,
    /// that is the trained model with its first weights.
    fn needs_frozen_model(&self) -> bool {
        false
    }

    /// Return false to train with all dropout off, as a loss that compares the model with itself must.
    fn allows_dropout(&self) -> bool {
        true
    }
}

/// The losses of a micro-batch, whose mean over the global batch is the run's loss.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Loss {
    /// `[batch, seq]`. The mean is over the unmasked targets.
    PerToken(Tensor<2>),
    /// `[batch]`, computed from [`Context::sum_over_sequence`]. The mean is over the sequences that have a target.
    PerSequence(Tensor<1>),
}
