//! A whole run: checks first, then the run folder, then the ranks.

mod changes;
mod hooks;
mod rank;
mod start;

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ashloom_core::Optimizer;
use ashloom_parallel::{EngineBuilder, LoadRules, MicroStepHook, Schedule, Trace, Training, Weights, launch};
use ashloom_store::{Location, Series};
pub use hooks::{Moment, TrainHook};
use start::Start;

use crate::data::{Data, DataSource};
use crate::optim::{self, LrSchedule, builtin_schedule};
use crate::run::{self, RunFolder, RunState};
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer, memory};

/// Trains a model as a [`RunConfig`] says, resuming if its run folder has a checkpoint.
#[must_use]
pub struct Trainer {
    source: ModelSource,
    config: RunConfig,
    data: Option<(Arc<dyn DataSource>, Option<Arc<dyn DataSource>>)>,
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

/// A run that has passed every check.
struct Plan<'a> {
    trainer: &'a Trainer,
    source: ModelSource,
    data: Data,
    training: Vec<Option<Training>>,
    micro_batch: usize,
    folder: RunFolder,
    series: Series,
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
        Self { data: Some((train, validation)), ..self }
    }

    /// Adds an optimizer that `optim.name` or a group can name.
    pub fn optimizer(mut self, name: &str, optimizer: impl Optimizer + 'static) -> Self {
        self.optimizers.insert(name.to_owned(), Arc::new(optimizer));
        self
    }

    /// Adds a learning-rate schedule that `optim.schedule` can name.
    pub fn lr_schedule(mut self, name: &str, schedule: impl LrSchedule + 'static) -> Self {
        self.lr_schedules.insert(name.to_owned(), Arc::new(schedule));
        self
    }

    /// Runs the pipeline by a schedule of your own.
    pub fn pipeline_schedule(self, schedule: Schedule) -> Self {
        Self { pipeline_schedule: Some(schedule), ..self }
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
        Self { trace: Some(path.into()), ..self }
    }

    /// Goes on from this checkpoint: a branch if it is another run's, a rollback if it is this one's.
    pub fn resume_from(self, checkpoint: impl Into<Location>) -> Self {
        Self { resume_from: Some(checkpoint.into()), ..self }
    }

    /// Accepts, and records, settings that differ from those of the run being resumed.
    pub fn allow_change(self) -> Self {
        Self { allow_change: true, ..self }
    }

    /// Saves and returns after `step`, with the schedule unchanged.
    pub fn stop_after(self, step: u64) -> Self {
        Self { stop_after: Some(step), ..self }
    }

    /// Saves and returns after the first step that ends with `flag` set, as a signal handler might set it.
    pub fn stop_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop_flag: flag, ..self }
    }

    /// Keeps the checkpoints under `storage`, as `checkpoint.url` does, for a storage that no URL names.
    pub fn checkpoints_in(self, storage: Location) -> Self {
        Self { storage: Some(storage), ..self }
    }

    /// Writes nothing to standard error.
    pub fn quiet(self) -> Self {
        Self { is_quiet: true, ..self }
    }

    /// Checks everything, then trains to the last step.
    pub fn run(&self) -> Result<Summary> {
        let plan = self.plan()?;
        let trace = self.trace.as_ref().map(|path| {
            let unwritable = |error| {
                Error::Input(format!("cannot write the trace to {}: {error}; choose another path", path.display()))
            };
            Trace::create(path).map(Arc::new).map_err(unwritable)
        });
        let trace = trace.transpose()?;
        let mut notes = plan.data.notes.clone();
        let result = loop {
            let attempt = Start::find(&plan).and_then(|start| plan.train(&start, &notes, trace.clone()));
            match attempt.as_ref().err().map(|error| plan.fall_back(error)) {
                Some(Ok(Some(note))) => notes.push(note),
                Some(Err(error)) => break Err(error),
                _ => break attempt,
            }
        };
        let finished = trace
            .zip(self.trace.as_ref())
            .map_or(Ok(()), |(trace, path)| trace.finish().map_err(Error::io("write", path)));
        result.and_then(|summary| finished.map(|()| summary))
    }

    fn plan(&self) -> Result<Plan<'_>> {
        let config = &self.config;
        let out = config.run.out.as_deref().filter(|out| !out.as_os_str().is_empty());
        let out = out.ok_or_else(|| Error::Input("there is no run folder; name one with --out".into()))?;
        if self.stop_after == Some(0) {
            return Err(Error::Input("--stop-after is 0, and steps count from 1; give at least 1".into()));
        }
        // The run folder, which need not exist yet, is a fine place for a trace.
        let trace_folder = self.trace.as_deref().and_then(Path::parent).filter(|folder| !out.starts_with(folder));
        if let Some(folder) = trace_folder.filter(|folder| !folder.is_dir() && !folder.as_os_str().is_empty()) {
            return Err(Error::Input(format!(
                "cannot write the trace into {}, which is no folder; choose another path",
                folder.display()
            )));
        }
        let source = self.source.configured(config)?;
        let micro_batch = config.check_shape(source.model())?;
        config.check_training()?;
        self.lr_schedule_of(config)?;
        let training = optim::assign(source.model(), &config.optim, &self.optimizers)?;
        self.resolved(&source)?.to_toml()?;
        hooks::check_names(&self.hooks)?;
        memory::check_fits(source.model(), least_copies(&source, config, &training))?;
        let data = Data::open(config, &source, self.data.clone(), !self.is_quiet)?;

        let url = config.checkpoint.url.as_deref().map(Location::parse).transpose()?;
        let series = run::series_in(&self.storage.clone().or(url).unwrap_or_else(|| out.into()));
        config.checkpoint.memory_budget.check_for(series.root())?;
        // A run under way needs neither its first weights nor the checkpoint it branched from, which may be gone.
        if series.steps()?.is_empty() {
            match &self.resume_from {
                Some(named) => start::named_checkpoint(named).map(drop)?,
                None => source.engine(config).check()?,
            }
        }
        let folder = RunFolder::open(out)?;
        // The lock shows that no other writer is at work. An object store is cleaned only once it is taken over.
        if !series.root().is_in_object_store() {
            series.remove_unfinished()?;
        }
        Ok(Plan { trainer: self, source, data, training, micro_batch, folder, series })
    }

    /// The configuration with absolute paths, and with the defaults filled in that do not depend on a resume.
    fn resolved(&self, source: &ModelSource) -> Result<RunConfig> {
        let mut config = self.config.clone();
        let absolute = |path: &Path| path::absolute(path).map_err(Error::unreadable(path));
        config.run.out = config.run.out.as_deref().map(absolute).transpose()?;
        let data = &mut config.data;
        let lists = data.source.iter_mut().map(|source| &mut source.paths).chain([&mut data.paths]);
        for path in lists.chain(config.eval.set.iter_mut().map(|set| &mut set.paths)).flatten().chain(&mut data.cache) {
            *path = absolute(path)?;
        }
        let tokenizer = source.tokenizer();
        for (name, pinned) in [
            (&mut config.run.model, source.pinned.as_ref()),
            (&mut config.data.tokenizer, tokenizer.as_ref().and_then(Tokenizer::pinned)),
        ] {
            if let Some((name, pinned)) = name.as_mut().zip(pinned).filter(|(name, pinned)| pinned.is_meant_by(name)) {
                *name = pinned.to_string();
            }
        }
        let is_preset = config.run.model.as_ref().is_some_and(|name| Path::new(name).is_dir())
            && *source.weights() == Weights::Fresh;
        let names = [
            config.run.model.as_mut().filter(|_| !is_preset),
            config.data.tokenizer.as_mut().filter(|name| *name != "bytes"),
        ];
        for name in names.into_iter().flatten().filter(|name| Path::new(name).exists()) {
            *name = absolute(Path::new(name))?.to_string_lossy().into_owned();
        }
        config.run.seq_len = Some(config.seq_len(source.model()));
        Ok(config)
    }

    fn lr_schedule_of(&self, config: &RunConfig) -> Result<Arc<dyn LrSchedule>> {
        match self.lr_schedules.get(&config.optim.schedule) {
            Some(custom) => Ok(custom.clone()),
            None => Ok(Arc::new(builtin_schedule(&config.optim, config.run.steps)?)),
        }
    }
}

/// The fewest values that all ranks together hold for each of the model's.
fn least_copies(source: &ModelSource, config: &RunConfig, training: &[Option<Training>]) -> f64 {
    let (layout, model) = (&config.parallel, source.model());
    let copies = |sharded_from| {
        (if layout.zero >= sharded_from { layout.dp / layout.shard_group.unwrap_or(layout.dp) } else { layout.dp })
            as f64
    };
    let values = model.params().iter().zip(training).map(|(param, training)| {
        let trained = training
            .as_ref()
            .map_or(0.0, |training| copies(2) + copies(1) * training.optimizer.state(param).len() as f64);
        param.count() as f64 * (copies(3) + trained)
    });
    values.sum::<f64>() / model.param_count().max(1) as f64
}

impl Plan<'_> {
    fn train(&self, start: &Start, notes: &[String], trace: Option<Arc<Trace>>) -> Result<Summary> {
        let config = &start.state.config;
        let last_step = config.run.steps.min(self.trainer.stop_after.unwrap_or(u64::MAX));
        if let Some(checkpoint) = start.checkpoint.as_ref().filter(|_| start.state.step >= last_step && !start.is_turn)
        {
            rank::say_finished(self, start, notes);
            return Ok(start.state.summary(checkpoint.clone(), false));
        }
        if start.state.step >= last_step {
            return Err(Error::Input(format!(
                "the checkpoint is at step {}, so no step is left to take; raise --steps or --stop-after",
                start.state.step
            )));
        }
        let engine = self.engine(start, trace);
        let lr_schedule = self.trainer.lr_schedule_of(config)?;
        let shared = rank::Shared { plan: self, start, notes, lr_schedule: &*lr_schedule, last_step };
        let mut ends = launch(config.parallel.ranks(), config.run.threads, |world| shared.rank_main(&engine, world))?;
        let (state, interrupted) = ends.swap_remove(0);
        Ok(state.summary(self.series.at(state.step), interrupted))
    }

    fn engine(&self, start: &Start, trace: Option<Arc<Trace>>) -> EngineBuilder {
        let config = &start.state.config;
        let mut engine = self.source.engine(config).training(|param| self.training[param.index()].clone());
        if let Some(checkpoint) = &start.checkpoint {
            let mut rules = LoadRules::default();
            rules.budget = config.checkpoint.memory_budget;
            engine = engine.weights(Weights::Resume(checkpoint.clone()), rules);
        }
        let hooks = self.trainer.micro_step_hooks.iter().cloned().chain(trace.map(|trace| trace as _));
        self.trainer
            .pipeline_schedule
            .iter()
            .cloned()
            .fold(hooks.fold(engine, EngineBuilder::hook), EngineBuilder::schedule)
    }

    /// If `error` is damage to the newest checkpoint and there is an older one, sets it aside and says so.
    fn fall_back(&self, error: &Error) -> Result<Option<String>> {
        let Some(file) = error.damaged_file() else { return Ok(None) };
        let [.., _, step] = self.series.steps()?[..] else { return Ok(None) };
        if !file.starts_with(self.series.at(step).describe()) {
            return Ok(None);
        }
        let (shelved, damage) = (self.series.set_aside(step, "damaged")?, error.to_string());
        let damage = damage.split(". Restore").next().unwrap_or_default();
        Ok(Some(format!("warning: {damage}; moved it to {shelved} and fell back to the checkpoint before")))
    }
}

impl RunState {
    fn summary(&self, checkpoint: Location, interrupted: bool) -> Summary {
        Summary { step: self.step, loss: self.loss, val_loss: self.val_loss, checkpoint, interrupted }
    }
}
