//! Hooks on whole steps: the user's code, called at fixed points of the training loop.
//!
//! Within a step the order is `after_gradients`, `after_update`, `after_evaluation`, `before_save`.
//! A hook's state is saved under the hook's name, so names must be unique.

use std::collections::BTreeSet;
use std::sync::Arc;

use ashloom_core::engine::Term;
use ashloom_parallel::{Engine, HookError};
use serde_json::Value;

use crate::run::StepMetrics;
use crate::{Error, Result};

/// A callback in a run's steps. Every rank calls the hook, on the rank's own thread, and an error
/// stops all ranks.
///
/// Keep what must survive a resume in [`Moment::state`], not in the hook.
#[doc(alias = "Callback")]
pub trait TrainHook: Send + Sync {
    /// The name in error messages, and under which its state is saved.
    fn name(&self) -> &str;

    /// Whether the weights that the hook sets are the same bits under every layout. An exact run refuses a hook that sets
    /// weights without saying so. [`Engine::weight`] and [`Moment::metric`] give such values; shards and their norms do not.
    fn is_exact(&self) -> bool {
        false
    }

    /// After gradients are reduced over all ranks, before clipping.
    fn after_gradients(&self, _moment: &mut Moment) -> Result<(), HookError> {
        Ok(())
    }

    /// After the weights are updated, unless the step was skipped.
    fn after_update(&self, _moment: &mut Moment) -> Result<(), HookError> {
        Ok(())
    }

    /// After each validation.
    fn after_evaluation(&self, _moment: &mut Moment) -> Result<(), HookError> {
        Ok(())
    }

    /// Before each checkpoint is written.
    fn before_save(&self, _moment: &mut Moment) -> Result<(), HookError> {
        Ok(())
    }
}

/// What a [`TrainHook`] sees and can do on one rank.
pub struct Moment<'a> {
    pub(super) engine: &'a Engine,
    pub(super) metrics: &'a mut StepMetrics,
    pub(super) state: &'a mut Value,
    pub(super) stop: &'a mut bool,
}

impl Moment<'_> {
    /// This rank's engine, with its shards of the weights and gradients.
    pub fn engine(&self) -> &Engine {
        self.engine
    }

    /// The step, from 1.
    pub fn step(&self) -> u64 {
        self.metrics.step
    }

    /// A value of this step's line in `metrics.jsonl`, such as `loss`, `grad_norm`, `val_loss` or a named term.
    pub fn metric(&self, name: &str) -> Option<f64> {
        let line = serde_json::to_value(&*self.metrics).ok()?;
        line.get(name)?.as_f64()
    }

    /// Adds a value to this step's line; rank 0's is the one written.
    pub fn log(&mut self, name: &str, value: f64) -> Result<(), HookError> {
        if Term::RESERVED.contains(&name) {
            return Err(format!("the trainer logs `{name}` itself; choose another name").into());
        }
        self.metrics.named.insert(name.to_owned(), value);
        Ok(())
    }

    /// The hook's own state, at first `null`. Rank 0's is saved in checkpoints and given to every rank on a resume.
    pub fn state(&mut self) -> &mut Value {
        self.state
    }

    /// Makes all ranks save and stop at the end of this step.
    pub fn stop(&mut self) {
        *self.stop = true;
    }
}

pub(super) fn check_names(hooks: &[Arc<dyn TrainHook>]) -> Result<()> {
    let mut seen = BTreeSet::new();
    for hook in hooks {
        let name = hook.name();
        if !seen.insert(name) {
            return Err(Error::Input(format!(
                "two hooks are named `{name}`; give each its own name"
            )));
        }
    }
    Ok(())
}
