//! The ranks that generate. All of them follow the same texts, and only the first talks to the user.

use std::sync::{Mutex, PoisonError};

use ashloom_parallel::{Engine, launch, launch_threads};

use crate::{Error, ModelSource, Result, RunConfig, memory};

/// Loads the model under the layout of `config`, runs `work` on each rank, and returns the result of this process's first.
pub(super) fn on_each_rank<T: Send>(
    source: &ModelSource,
    config: &RunConfig,
    work: impl Fn(&Engine) -> Result<T> + Sync,
) -> Result<T> {
    config.check_machine()?;
    if config.parallel.pp > 1 {
        return Err(Error::Input(
            "a pipeline cannot generate, since it would work on one token at a time; use --tp, --ep or --zero 3 to \
             divide the model"
                .into(),
        ));
    }
    let builder = source.engine(config).for_generation();
    source.check_base(config.checkpoint.memory_budget, None)?;
    builder.check()?;
    memory::check_weights(source.model(), &builder.kept_in_bf16()?, config)?;

    let work_on_rank = |world| work(&builder.build(world)?);
    let mut results = match config.parallel.ranks() {
        // One rank works alone, also in a process that a launcher has started.
        1 => launch_threads(1, config.run.threads, work_on_rank)?,
        ranks => launch(ranks, config.run.threads, work_on_rank)?,
    };
    Ok(results.swap_remove(0))
}

/// Something of the caller's, such as a callback, that only rank 0 uses.
pub(super) struct OnFirstRank<T>(Mutex<T>);

impl<T> OnFirstRank<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// What `use_it` returns on rank 0, and `None` on the other ranks.
    pub(super) fn with<R>(&self, engine: &Engine, use_it: impl FnOnce(&mut T) -> R) -> Option<R> {
        if engine.rank() != 0 {
            return None;
        }
        let mut value = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Some(use_it(&mut value))
    }
}
