//! Notices that a run has diverged, and knows its last good checkpoint.
//!
//! The loss of a step is computed before that step's update, so a checkpoint is known to be good
//! only once the *next* step is sound. Until a newer checkpoint has passed that test, retention
//! keeps the last one that has.
//!
//! All of this follows from the global loss and gradient norm, so every rank decides alike.

use std::fmt;

use ashloom_store::Series;

use crate::Error;
use crate::run::RunState;

/// A loss this many times an untrained model's is no ordinary spike.
const EXPLOSION_FACTOR: f64 = 10.0;

/// What is wrong with a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symptom {
    NotFinite,
    Exploded,
    /// Activations overflowed inside a norm, which then gives zeros: the logits are all equal and
    /// no gradient flows. The loss looks like an untrained model's.
    Collapsed,
}

impl Symptom {
    /// The symptom of a step that has targets, or `None` if the step is sound.
    pub(super) fn of(
        loss: f64,
        grad_norm: f64,
        first_loss: Option<f64>,
        vocab_size: usize,
    ) -> Option<Self> {
        let uniform_loss = (vocab_size as f64).ln();
        let untrained_loss = first_loss.unwrap_or(loss).max(uniform_loss);
        if !loss.is_finite() || !grad_norm.is_finite() {
            Some(Self::NotFinite)
        } else if loss > EXPLOSION_FACTOR * untrained_loss {
            Some(Self::Exploded)
        } else if grad_norm == 0.0 && loss > 0.0 && (loss - uniform_loss).abs() < 1e-4 {
            Some(Self::Collapsed)
        } else {
            None
        }
    }

    /// The error that ends a run in `state`.
    pub(super) fn error(self, state: &RunState, series: &Series) -> Error {
        let RunState { step, skips, .. } = state;
        let streak = if *skips > 1 {
            format!(" for {skips} steps in a row")
        } else {
            String::new()
        };
        Error::Diverged(format!(
            "training diverged at step {step}: {self}{streak}. {}",
            remedy(state, series)
        ))
    }
}

impl fmt::Display for Symptom {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotFinite => write!(f, "the gradient was not finite"),
            Self::Exploded => write!(
                f,
                "the loss was over {EXPLOSION_FACTOR} times an untrained model's"
            ),
            Self::Collapsed => write!(f, "all logits were equal and the gradient was zero"),
        }
    }
}

/// Whether a run that ends in `state` has diverged. One gradient that is not finite, which leaves no
/// loss in the state, ruins nothing, because its update is skipped.
pub(super) fn is_ruined(state: &RunState) -> bool {
    state.skips > 1 || (state.skips == 1 && state.loss.is_some())
}

/// What to do about a run that diverged, in whole sentences.
pub(super) fn remedy(state: &RunState, series: &Series) -> String {
    match state.good_step {
        Some(step) => format!(
            "The last good checkpoint is that of step {step}, which is kept. Go on from it with a \
             lower --lr, --allow-change and --resume-from {}",
            series.at(step)
        ),
        None => {
            "No checkpoint is known to be good. Start again with a lower --lr, in another --out"
                .into()
        }
    }
}
