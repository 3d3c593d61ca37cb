//! What a trainer is given in code, besides its model and its configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ashloom_core::{Objective, Optimizer};
use ashloom_parallel::{EngineBuilder, MicroStepHook, Schedule};
use ashloom_store::Location;

use super::hooks::TrainHook;
use crate::data::OwnData;
use crate::optim::{LrSchedule, builtin_schedule};
use crate::{ModelSource, Result, RunConfig};

/// Each field is set, and described, by a method of [`Trainer`](crate::Trainer).
#[derive(Default)]
pub(super) struct Options {
    pub data: Option<OwnData>,
    pub optimizers: BTreeMap<String, Arc<dyn Optimizer>>,
    pub objective: Option<Arc<dyn Objective>>,
    pub frozen_model: Option<ModelSource>,
    pub lr_schedules: BTreeMap<String, Arc<dyn LrSchedule>>,
    pub pipeline_schedule: Option<Schedule>,
    pub hooks: Vec<Arc<dyn TrainHook>>,
    pub micro_step_hooks: Vec<Arc<dyn MicroStepHook>>,
    pub trace: Option<PathBuf>,
    pub resume_from: Option<Location>,
    pub storage: Option<Location>,
    pub stop_flag: Arc<AtomicBool>,
    pub allow_change: bool,
    pub stop_after: Option<u64>,
    pub is_quiet: bool,
}

impl Options {
    /// A builder for the run's engine, with the model's first weights and no optimizers yet.
    pub(super) fn engine_builder(&self, source: &ModelSource, config: &RunConfig) -> EngineBuilder {
        let mut builder = source.engine(config);
        if let Some(schedule) = &self.pipeline_schedule {
            builder = builder.schedule(schedule.clone());
        }
        if config.run.graphs {
            builder = builder.graphs();
        }
        builder
    }

    /// Process 0 writes `trace.json`, process 1 writes `trace.1.json`, and so on.
    pub(super) fn trace_of_process(&self, process: usize) -> Option<PathBuf> {
        let path = self.trace.as_ref()?;
        if process == 0 {
            return Some(path.clone());
        }
        let extension = path.extension().unwrap_or_default();
        Some(
            path.with_extension(process.to_string())
                .with_added_extension(extension),
        )
    }

    /// The schedule that `optim.schedule` names. A custom schedule hides a built-in one of its name.
    pub(super) fn lr_schedule(&self, config: &RunConfig) -> Result<Arc<dyn LrSchedule>> {
        match self.lr_schedules.get(&config.optim.schedule) {
            Some(custom) => Ok(custom.clone()),
            None => Ok(Arc::new(builtin_schedule(&config.optim, config.run.steps)?)),
        }
    }
}
