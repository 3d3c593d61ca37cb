//! What a finished call of the trainer returns.

use ashloom_store::Location;

use crate::run::RunState;

/// How a call of [`Trainer::run`](crate::Trainer::run) ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The last step taken.
    pub step: u64,
    /// The loss of that step, if finite.
    pub loss: Option<f64>,
    /// The validation loss at that step, if measured.
    pub val_loss: Option<f64>,
    /// The step with the lowest validation loss, in a run that keeps its best.
    pub best_step: Option<u64>,
    /// That loss.
    pub best_val_loss: Option<f64>,
    /// The checkpoint of the last step.
    pub checkpoint: Location,
    /// Whether the flag of [`Trainer::stop_on`](crate::Trainer::stop_on) stopped the run early.
    pub interrupted: bool,
}

impl Summary {
    /// The summary of a run that ended in `state` without being interrupted.
    pub(super) fn new(state: &RunState, checkpoint: Location) -> Self {
        Self {
            step: state.step,
            loss: state.loss,
            val_loss: state.val_loss,
            best_step: state.best_step(),
            best_val_loss: state.best.as_ref().map(|best| best.val_loss),
            checkpoint,
            interrupted: false,
        }
    }
}
