//! A whole training run: the checks, the run folder, and then the loop on every rank.
//!
//! [`Trainer::run`] goes through these files in order:
//!
//! 1. `plan` checks the settings, opens the data and locks the run folder.
//! 2. `start` finds the checkpoint to resume from, if there is one.
//! 3. `attempt` launches the ranks, and falls back to an older checkpoint if the newest is damaged.
//! 4. `setup` builds each rank's engine and takes over the run folder.
//! 5. `rank` is the training loop. Start there to see what a step does.
//!
//! Two things must stay true. No checkpoint, metric or configuration in the run folder changes
//! until every rank has its weights. And all ranks make the same collective calls in the same
//! order, so a decision that depends on a clock, a signal or a hook is exchanged before any rank
//! acts on it.

mod attempt;
mod changes;
mod damage;
mod divergence;
mod hooks;
mod length;
mod options;
mod param_norms;
mod plan;
mod rank;
mod resolve;
mod setup;
mod start;
mod summary;
mod validation;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ashloom_core::{Objective, Optimizer};
use ashloom_parallel::{MicroStepHook, Schedule};
use ashloom_store::Location;
pub use hooks::{Moment, TrainHook};
use options::Options;
use plan::Plan;
pub use summary::Summary;

use crate::data::DataSource;
use crate::optim::LrSchedule;
use crate::{ModelSource, Result, RunConfig};

/// Trains a model as a [`RunConfig`] says, resuming if its run folder has a checkpoint.
#[must_use]
pub struct Trainer {
    source: ModelSource,
    config: RunConfig,
    options: Options,
}

impl Trainer {
    /// A trainer for this model. It does nothing until [`Trainer::run`].
    pub fn new(source: ModelSource, config: RunConfig) -> Self {
        Self {
            source,
            config,
            options: Options::default(),
        }
    }

    /// Trains, and validates, on your own data instead of the configuration's files.
    pub fn data(
        mut self,
        train: Arc<dyn DataSource>,
        validation: Option<Arc<dyn DataSource>>,
    ) -> Self {
        self.options.data = Some((train, validation));
        self
    }

    /// Trains, and validates, by this loss in place of the model's own or of DPO.
    ///
    /// [`Objective`] shows how to write one, and [`Distillation`](crate::objective::Distillation)
    /// how to train by one.
    pub fn objective(mut self, objective: impl Objective) -> Self {
        self.options.objective = Some(Arc::new(objective));
        self
    }

    /// The frozen model that the objective reads, in place of the run's first weights. With no objective of your
    /// own it is the reference of DPO if the data holds pairs, and otherwise a teacher to distill.
    #[doc(alias = "teacher", alias = "ref_model")]
    pub fn frozen_model(mut self, source: ModelSource) -> Self {
        self.options.frozen_model = Some(source);
        self
    }

    /// Adds an optimizer that `optim.name` or a group can name.
    pub fn optimizer(mut self, name: &str, optimizer: impl Optimizer + 'static) -> Self {
        self.options
            .optimizers
            .insert(name.to_owned(), Arc::new(optimizer));
        self
    }

    /// Adds a learning-rate schedule that `optim.schedule` can name.
    pub fn lr_schedule(mut self, name: &str, schedule: impl LrSchedule + 'static) -> Self {
        self.options
            .lr_schedules
            .insert(name.to_owned(), Arc::new(schedule));
        self
    }

    /// Runs the pipeline by a schedule of your own.
    pub fn pipeline_schedule(mut self, schedule: Schedule) -> Self {
        self.options.pipeline_schedule = Some(schedule);
        self
    }

    /// Adds a hook on whole steps.
    #[doc(alias = "callback")]
    pub fn hook(mut self, hook: Arc<dyn TrainHook>) -> Self {
        self.options.hooks.push(hook);
        self
    }

    /// Adds a hook on micro-steps.
    pub fn micro_step_hook(mut self, hook: Arc<dyn MicroStepHook>) -> Self {
        self.options.micro_step_hooks.push(hook);
        self
    }

    /// Writes a timeline of every rank's work to `path`, in Chrome's trace format.
    pub fn trace(mut self, path: impl Into<PathBuf>) -> Self {
        self.options.trace = Some(path.into());
        self
    }

    /// Continues from this checkpoint: a branch if the checkpoint is another run's, and a rollback
    /// if it is this run's.
    pub fn resume_from(mut self, checkpoint: impl Into<Location>) -> Self {
        self.options.resume_from = Some(checkpoint.into());
        self
    }

    /// Accepts, and records, settings that differ from those of the run being resumed.
    pub fn allow_change(mut self) -> Self {
        self.options.allow_change = true;
        self
    }

    /// Saves and returns after `step`, with the learning-rate schedule unchanged.
    pub fn stop_after(mut self, step: u64) -> Self {
        self.options.stop_after = Some(step);
        self
    }

    /// Saves and returns after the first step that ends with `flag` set, as by a signal handler.
    ///
    /// If the flag is set while a large corpus is being tokenized, there is nothing to save yet, and
    /// the run ends with [`Error::Interrupted`](crate::Error::Interrupted).
    pub fn stop_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.options.stop_flag = flag;
        self
    }

    /// Keeps the checkpoints under `storage`, as `checkpoint.url` does, for a storage that no URL
    /// names.
    pub fn checkpoints_in(mut self, storage: Location) -> Self {
        self.options.storage = Some(storage);
        self
    }

    /// Writes nothing to standard error.
    pub fn quiet(mut self) -> Self {
        self.options.is_quiet = true;
        self
    }

    /// Checks everything, then trains to the last step.
    ///
    /// Under `mpirun` or `srun` every process calls this and is one rank, and a `dp` of 1 is raised
    /// to use all the processes.
    #[doc(alias = "fit", alias = "train")]
    pub fn run(&self) -> Result<Summary> {
        let mut config = self.config.clone();
        let (job, layout_warning) = config.join_job()?;

        let plan = Plan::new(&self.source, config, &self.options, job);
        let result = plan.and_then(|plan| attempt::run(&plan, layout_warning));
        if result.is_err() {
            // The other processes would otherwise wait for this one until their deadline.
            job.fail();
        }
        result
    }
}
