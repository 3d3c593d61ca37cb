//! Every check that a run must pass before any work.

use std::path::{self, Path};
use std::sync::Arc;

use ashloom_parallel::estimate::flops_per_token;
use ashloom_parallel::{EngineBuilder, Job, LoadRules, Training, Weights};
use ashloom_store::{Location, Series};
use serde_json::json;

use super::{Trainer, hooks, start};
use crate::data::Data;
use crate::optim::{self, LrSchedule, builtin_schedule};
use crate::run::{self, RunFolder};
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer, agreement, memory};

/// A run that has passed every check.
pub(super) struct Plan<'a> {
    pub trainer: &'a Trainer,
    pub job: &'a Job,
    /// With its layout fitted to the job.
    pub config: RunConfig,
    pub source: ModelSource,
    pub data: Data,
    pub training: Vec<Option<Training>>,
    pub micro_batch: usize,
    pub flops_per_token: f64,
    pub folder: RunFolder,
    pub series: Series,
}

impl<'a> Plan<'a> {
    pub(super) fn new(trainer: &'a Trainer, job: &'a Job, own_config: RunConfig) -> Result<Self> {
        let config = &own_config;
        let out = config
            .run
            .out
            .as_deref()
            .filter(|out| !out.as_os_str().is_empty());
        let out =
            out.ok_or_else(|| Error::Input("there is no run folder; name one with --out".into()))?;
        if trainer.stop_after == Some(0) {
            return Err(Error::Input(
                "--stop-after is 0, and steps count from 1; give at least 1".into(),
            ));
        }
        // The run folder, which need not exist yet, is a fine place for a trace.
        let trace_folder = trainer
            .trace
            .as_deref()
            .and_then(Path::parent)
            .filter(|folder| !out.starts_with(folder));
        if let Some(folder) =
            trace_folder.filter(|folder| !folder.is_dir() && !folder.as_os_str().is_empty())
        {
            return Err(Error::Input(format!(
                "cannot write the trace into {}, which is no folder; choose another path",
                folder.display()
            )));
        }
        let source = trainer.source.configured(config)?;
        let micro_batch = config.check_shape(source.model())?;
        config.check_training()?;
        trainer.lr_schedule_of(config)?;
        let training = optim::assign(source.model(), &config.optim, &trainer.optimizers)?;
        resolved(config, &source)?.to_toml()?;
        hooks::check_names(&trainer.hooks)?;
        let estimate = memory::check_training(job, &source, config, &training, micro_batch)?;
        let mut data = Data::open(
            config,
            &source,
            trainer.data.clone(),
            !trainer.is_quiet && job.index() == 0,
        )?;

        data.notes.extend(estimate);
        let url = config
            .checkpoint
            .url
            .as_deref()
            .map(Location::parse)
            .transpose()?;
        let series = run::series_in(
            &trainer
                .storage
                .clone()
                .or(url)
                .unwrap_or_else(|| out.into()),
        );
        config.checkpoint.memory_budget.check_for(series.root())?;
        // A run under way needs neither its first weights nor the checkpoint it branched from, which may be gone.
        let is_new = series.steps()?.is_empty();
        if let Some(named) = trainer.resume_from.as_ref().filter(|_| is_new) {
            start::named_checkpoint(named)?;
        }
        let engine = trainer.engine(&source, config);
        if is_new && trainer.resume_from.is_none() {
            engine
        } else {
            engine.weights(Weights::Fresh, LoadRules::default())
        }
        .check()?;
        agreement::check(
            job,
            config,
            &source,
            &data,
            json!({"step to stop after": trainer.stop_after}),
        )?;

        let locked = (job.index() == 0)
            .then(|| RunFolder::open(out))
            .transpose()?;
        // The lock shows that no other writer is at work. An object store is cleaned only once it is taken over.
        if locked.is_some() && !series.root().is_in_object_store() {
            series.remove_unfinished()?;
        }
        let attempt = job
            .exchange("opening the run folder", series.attempt().to_owned())?
            .swap_remove(0);
        let (folder, series) = (
            locked.map_or_else(|| RunFolder::join(out), Ok)?,
            series.for_attempt(attempt),
        );
        let flops_per_token = flops_per_token(source.model(), config.seq_len(source.model()));
        Ok(Self {
            flops_per_token,
            trainer,
            job,
            config: own_config,
            source,
            data,
            training,
            micro_batch,
            folder,
            series,
        })
    }

    pub(super) fn resolved(&self) -> Result<RunConfig> {
        resolved(&self.config, &self.source)
    }
}

/// The configuration with absolute paths, and with the defaults filled in that do not depend on a resume.
fn resolved(config: &RunConfig, source: &ModelSource) -> Result<RunConfig> {
    let mut config = config.clone();
    let absolute = |path: &Path| path::absolute(path).map_err(Error::unreadable(path));
    config.run.out = config.run.out.as_deref().map(absolute).transpose()?;
    let data = &mut config.data;
    let lists = data
        .source
        .iter_mut()
        .map(|source| &mut source.paths)
        .chain([&mut data.paths]);
    for path in lists
        .chain(config.eval.set.iter_mut().map(|set| &mut set.paths))
        .flatten()
        .chain(&mut data.cache)
    {
        *path = absolute(path)?;
    }
    let tokenizer = source.tokenizer();
    for (name, pinned) in [
        (&mut config.run.model, source.pinned.as_ref()),
        (
            &mut config.data.tokenizer,
            tokenizer.as_ref().and_then(Tokenizer::pinned),
        ),
    ] {
        if let Some((name, pinned)) = name
            .as_mut()
            .zip(pinned)
            .filter(|(name, pinned)| pinned.is_meant_by(name))
        {
            *name = pinned.to_string();
        }
    }
    let is_preset = config
        .run
        .model
        .as_ref()
        .is_some_and(|name| Path::new(name).is_dir())
        && *source.weights() == Weights::Fresh;
    let names = [
        config.run.model.as_mut().filter(|_| !is_preset),
        config
            .data
            .tokenizer
            .as_mut()
            .filter(|name| *name != "bytes"),
    ];
    for name in names
        .into_iter()
        .flatten()
        .filter(|name| Path::new(name).exists())
    {
        *name = absolute(Path::new(name))?.to_string_lossy().into_owned();
    }
    config.run.seq_len = Some(config.seq_len(source.model()));
    Ok(config)
}

impl Trainer {
    pub(super) fn engine(&self, source: &ModelSource, config: &RunConfig) -> EngineBuilder {
        let engine = self
            .pipeline_schedule
            .iter()
            .cloned()
            .fold(source.engine(config), EngineBuilder::schedule);
        if config.run.graphs {
            engine.graphs()
        } else {
            engine
        }
    }

    pub(super) fn lr_schedule_of(&self, config: &RunConfig) -> Result<Arc<dyn LrSchedule>> {
        match self.lr_schedules.get(&config.optim.schedule) {
            Some(custom) => Ok(custom.clone()),
            None => Ok(Arc::new(builtin_schedule(&config.optim, config.run.steps)?)),
        }
    }
}
