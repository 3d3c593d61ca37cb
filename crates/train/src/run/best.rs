//! The step with the lowest validation loss so far.
//!
//! It is part of the run's state, so a resumed run keeps the same best step, and stops early at the same step, as one
//! that was never stopped.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Best {
    pub step: u64,
    pub val_loss: f64,
    /// The validations since, none of which was better.
    pub validations_since: u64,
    /// The fingerprint of the validation data. A loss on other data cannot be compared.
    pub data: String,
}

impl Best {
    /// Takes the validation of `step` into account. Of equal losses the earlier stays the best.
    pub(crate) fn update(best: &mut Option<Self>, step: u64, val_loss: f64, data: &str) {
        let is_better =
            val_loss.is_finite() && best.as_ref().is_none_or(|best| val_loss < best.val_loss);
        if is_better {
            *best = Some(Self {
                step,
                val_loss,
                validations_since: 0,
                data: data.to_owned(),
            });
        } else if let Some(best) = best {
            best.validations_since += 1;
        }
    }
}
