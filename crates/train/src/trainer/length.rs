//! The number of steps of a run whose length is given in epochs or in tokens.
//!
//! The last step is the first that reaches the length. Every step has a whole batch, so it may go a little beyond.

use crate::data::Data;
use crate::run::RunState;
use crate::{Error, Result, RunConfig};

/// Sets `config.run.steps` for a run that has come as far as `state`.
///
/// Only what is left is divided by the batch size, so the length also holds for a run that changes its batch.
pub(super) fn derive_steps(
    config: &mut RunConfig,
    seq_len: usize,
    data: &Data,
    state: &RunState,
) -> Result<()> {
    let run = &mut config.run;
    let samples_left = if let Some(epochs) = run.epochs {
        // Rounding to the nearest keeps 0.1 × 30 from becoming 4 samples.
        let samples = (epochs * data.train.epoch_len()).round().max(1.0) as u64;
        samples.saturating_sub(data.train.drawn_at(&state.position()))
    } else if let Some(tokens) = run.tokens {
        if data.holds_pairs {
            return Err(Error::Input(
                "pairs of answers differ in length, so run.tokens (--tokens) gives no number of steps; give --epochs or \
                 --steps"
                    .into(),
            ));
        }
        tokens.saturating_sub(state.tokens).div_ceil(seq_len as u64)
    } else {
        return Ok(());
    };

    let steps_left = samples_left.div_ceil(run.batch as u64);
    run.steps = state.step.saturating_add(steps_left);
    config.check_steps()
}
