//! Trains from the newest checkpoint that is sound.

use std::path::PathBuf;
use std::sync::Arc;

use ashloom_parallel::{EngineBuilder, LoadRules, Trace, Weights, launch};
use ashloom_store::Location;
use serde::{Deserialize, Serialize};

use super::{Plan, Start, Summary, rank};
use crate::run::RunState;
use crate::{Error, Result};

/// A damaged file that some rank met before any step. All ranks hear of it, so that they can fall back together.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Damage {
    file: PathBuf,
    message: String,
}

/// A result, unless damage was found.
pub(super) type Attempt<T> = Result<Result<T, Damage>>;

impl Damage {
    /// `result`, unless any rank that `exchange` reaches found damage.
    pub(super) fn share<T>(
        result: Result<T>,
        exchange: impl FnOnce(Option<Self>) -> Result<Vec<Option<Self>>>,
    ) -> Attempt<T> {
        let own = result.as_ref().err().and_then(|error| {
            Some(Self {
                file: error.damaged_file()?.into(),
                message: error.to_string(),
            })
        });
        if own.is_none() && result.is_err() {
            return result.map(Ok);
        }
        exchange(own)?
            .into_iter()
            .flatten()
            .next()
            .map_or_else(|| result.map(Ok), |damage| Ok(Err(damage)))
    }
}

impl Plan<'_> {
    pub(super) fn run(&self, warning: Option<String>) -> Result<Summary> {
        let path =
            self.trainer
                .trace
                .as_ref()
                .map(|path| match (self.job.index(), path.extension()) {
                    (0, _) => path.clone(),
                    (rank, extension) => path
                        .with_extension(rank.to_string())
                        .with_added_extension(extension.unwrap_or_default()),
                });
        let create = |path: &PathBuf| {
            Trace::create(path).map(Arc::new).map_err(|error| {
                Error::Input(format!(
                    "cannot write the trace to {}: {error}; choose another path",
                    path.display()
                ))
            })
        };
        let trace = path.as_ref().map(create).transpose()?;
        let result = self.attempts(
            self.data.notes.iter().cloned().chain(warning).collect(),
            trace.as_ref(),
        );
        let finished = trace.zip(path).map_or(Ok(()), |(trace, path)| {
            trace.finish().map_err(Error::io("write", &path))
        });
        result.and_then(|summary| finished.map(|()| summary))
    }

    fn attempts(&self, mut notes: Vec<String>, trace: Option<&Arc<Trace>>) -> Result<Summary> {
        loop {
            let start = Damage::share(Start::find(self), |own| {
                Ok(self.job.exchange("finding the checkpoint", own)?)
            })?;
            match start.map_or_else(
                |damage| Ok(Err(damage)),
                |start| self.train(&start, &notes, trace),
            )? {
                Ok(summary) => return Ok(summary),
                Err(damage) => notes.push(self.fall_back(damage)?),
            }
        }
    }

    fn train(
        &self,
        start: &Start,
        notes: &[String],
        trace: Option<&Arc<Trace>>,
    ) -> Attempt<Summary> {
        let (config, step) = (&start.state.config, start.state.step);
        let steps = self.job.exchange("comparing steps", step)?;
        if let Some(rank) = steps.iter().position(|&other| other != steps[0]) {
            return Err(Error::Input(format!(
                "rank 0 would go on from step {} and rank {rank} from step {}, so they do not see the same checkpoints; \
                 use a folder that all ranks share, or an object store with checkpoint.url",
                steps[0], steps[rank]
            )));
        }
        let last_step = config
            .run
            .steps
            .min(self.trainer.stop_after.unwrap_or(u64::MAX));
        if let Some(checkpoint) = start
            .checkpoint
            .as_ref()
            .filter(|_| step >= last_step && !start.is_turn)
        {
            rank::say_finished(self, start, notes);
            return Ok(Ok(start.state.summary(checkpoint.clone(), false)));
        }
        if step >= last_step {
            return Err(Error::Input(format!(
                "the checkpoint is at step {step}, so no step is left to take; raise --steps or --stop-after"
            )));
        }
        let (engine, lr_schedule) = (
            self.engine(start, trace),
            self.trainer.lr_schedule_of(config)?,
        );
        let shared = rank::Shared {
            plan: self,
            start,
            notes,
            lr_schedule: &*lr_schedule,
            last_step,
        };
        let mut ends = launch(config.parallel.ranks(), config.run.threads, |world| {
            shared.rank_main(&engine, world)
        })?;
        Ok(ends
            .swap_remove(0)
            .map(|(state, interrupted)| state.summary(self.series.at(state.step), interrupted)))
    }

    fn engine(&self, start: &Start, trace: Option<&Arc<Trace>>) -> EngineBuilder {
        let config = &start.state.config;
        let mut engine = self
            .trainer
            .engine(&self.source, config)
            .training(|param| self.training[param.index()].clone());
        if let Some(checkpoint) = &start.checkpoint {
            let mut rules = LoadRules::default();
            rules.budget = config.checkpoint.memory_budget;
            engine = engine.weights(Weights::Resume(checkpoint.clone()), rules);
        }
        let hooks = self
            .trainer
            .micro_step_hooks
            .iter()
            .cloned()
            .chain(trace.map(|trace| trace.clone() as _));
        hooks.fold(engine, EngineBuilder::hook)
    }

    /// If the damage is to the newest checkpoint and there is an older one, sets it aside and says so.
    fn fall_back(&self, Damage { file, message }: Damage) -> Result<String> {
        let set_aside = || -> Result<_> {
            let [.., _, step] = self.series.steps()?[..] else {
                return Ok(None);
            };
            let is_in_newest = file.starts_with(self.series.at(step).describe());
            Ok(is_in_newest
                .then(|| self.series.set_aside(step, "damaged"))
                .transpose()?
                .map(|shelved| shelved.to_string()))
        };
        let own = if self.job.index() == 0 {
            set_aside()?
        } else {
            None
        };
        let Some(shelved) = self.job.exchange("falling back", own)?.swap_remove(0) else {
            return Err(Error::Input(message));
        };
        let damage = message.split(". Restore").next().unwrap_or_default();
        Ok(format!(
            "warning: {damage}; moved it to {shelved} and fell back to the checkpoint before"
        ))
    }
}

impl RunState {
    fn summary(&self, checkpoint: Location, interrupted: bool) -> Summary {
        Summary {
            step: self.step,
            loss: self.loss,
            val_loss: self.val_loss,
            checkpoint,
            interrupted,
        }
    }
}
