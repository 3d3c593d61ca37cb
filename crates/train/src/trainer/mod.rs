//! A whole run: checks first, then the run folder, then the ranks.

mod attempt;
pub(crate) mod changes;
mod hooks;
mod plan;
mod rank;
mod start;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ashloom_core::Optimizer;
use ashloom_parallel::{MicroStepHook, Schedule};
use ashloom_store::Location;
pub use hooks::{Moment, TrainHook};
use plan::Plan;
use start::Start;

use crate::data::{DataSource, OwnData};
use crate::optim::LrSchedule;
use crate::{ModelSource, Result, RunConfig};

/// Trains a model as a [`RunConfig`] says, resuming if its run folder has a checkpoint.
#[must_use]
pub struct Trainer {
    source: ModelSource,
    config: RunConfig,
    data: Option<OwnData>,
    optimizers: BTreeMap<String, Arc<dyn Optimizer>>,
    lr_schedules: BTreeMap<String, Arc<dyn LrSchedule>>,
    pipeline_schedule: Option<Schedule>,
    hooks: Vec<Arc<dyn TrainHook>>,
    micro_step_hooks: Vec<Arc<dyn MicroStepHook>>,
    trace: Option<PathBuf>,
    resume_from: Option<Location>,
    storage: Option<Location>,
    stop_flag: Arc<AtomicBool>,
    allow_change: bool,
    stop_after: Option<u64>,
    is_quiet: bool,
}

/// How a call of [`Trainer::run`] ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The last step taken.
    pub step: u64,
    /// Its loss, if finite.
    pub loss: Option<f64>,
    /// Its validation loss, if measured.
    pub val_loss: Option<f64>,
    /// Its checkpoint.
    pub checkpoint: Location,
    /// Whether the flag of [`Trainer::stop_on`] stopped it early.
    pub interrupted: bool,
}

impl Trainer {
    /// A trainer for this model. It does nothing until [`Trainer::run`].
    pub fn new(source: ModelSource, config: RunConfig) -> Self {
        Self {
            source,
            config,
            data: None,
            optimizers: BTreeMap::new(),
            lr_schedules: BTreeMap::new(),
            pipeline_schedule: None,
            hooks: Vec::new(),
            micro_step_hooks: Vec::new(),
            trace: None,
            resume_from: None,
            storage: None,
            stop_flag: Arc::default(),
            allow_change: false,
            stop_after: None,
            is_quiet: false,
        }
    }

    /// Trains, and validates, on your own data instead of the configuration's files.
    pub fn data(self, train: Arc<dyn DataSource>, validation: Option<Arc<dyn DataSource>>) -> Self {
        Self {
            data: Some((train, validation)),
            ..self
        }
    }

    /// Adds an optimizer that `optim.name` or a group can name.
    pub fn optimizer(mut self, name: &str, optimizer: impl Optimizer + 'static) -> Self {
        self.optimizers.insert(name.to_owned(), Arc::new(optimizer));
        self
    }

    /// Adds a learning-rate schedule that `optim.schedule` can name.
    pub fn lr_schedule(mut self, name: &str, schedule: impl LrSchedule + 'static) -> Self {
        self.lr_schedules
            .insert(name.to_owned(), Arc::new(schedule));
        self
    }

    /// Runs the pipeline by a schedule of your own.
    pub fn pipeline_schedule(self, schedule: Schedule) -> Self {
        Self {
            pipeline_schedule: Some(schedule),
            ..self
        }
    }

    /// Adds a hook on whole steps.
    pub fn hook(mut self, hook: Arc<dyn TrainHook>) -> Self {
        self.hooks.push(hook);
        self
    }

    /// Adds a hook on micro-steps.
    pub fn micro_step_hook(mut self, hook: Arc<dyn MicroStepHook>) -> Self {
        self.micro_step_hooks.push(hook);
        self
    }

    /// Writes a timeline of every rank's work to `path`, in Chrome's trace format.
    pub fn trace(self, path: impl Into<PathBuf>) -> Self {
        Self {
            trace: Some(path.into()),
            ..self
        }
    }

    /// Goes on from this checkpoint: a branch if it is another run's, a rollback if it is this one's.
    pub fn resume_from(self, checkpoint: impl Into<Location>) -> Self {
        Self {
            resume_from: Some(checkpoint.into()),
            ..self
        }
    }

    /// Accepts, and records, settings that differ from those of the run being resumed.
    pub fn allow_change(self) -> Self {
        Self {
            allow_change: true,
            ..self
        }
    }

    /// Saves and returns after `step`, with the schedule unchanged.
    pub fn stop_after(self, step: u64) -> Self {
        Self {
            stop_after: Some(step),
            ..self
        }
    }

    /// Saves and returns after the first step that ends with `flag` set, as a signal handler might set it.
    pub fn stop_on(self, flag: Arc<AtomicBool>) -> Self {
        Self {
            stop_flag: flag,
            ..self
        }
    }

    /// Keeps the checkpoints under `storage`, as `checkpoint.url` does, for a storage that no URL names.
    pub fn checkpoints_in(self, storage: Location) -> Self {
        Self {
            storage: Some(storage),
            ..self
        }
    }

    /// Writes nothing to standard error.
    pub fn quiet(self) -> Self {
        Self {
            is_quiet: true,
            ..self
        }
    }

    /// Checks everything, then trains to the last step.
    ///
    /// Under `mpirun` or `srun` every process calls this and is one rank, and a `dp` of 1 is raised to use them all.
    pub fn run(&self) -> Result<Summary> {
        let mut config = self.config.clone();
        let (job, warning) = config.join_job()?;
        Plan::new(self, job, config)
            .and_then(|plan| plan.run(warning))
            .inspect_err(|_| job.fail())
    }
}
