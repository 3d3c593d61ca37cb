//! Where a run starts: anew, at its newest checkpoint, or at one that the user names.

use std::path::{self, PathBuf};

use ashloom_parallel::Weights;
use ashloom_store::{Checkpoint, Location};

use super::{Plan, changes};
use crate::run::{self, RunState};
use crate::{Error, ModelSource, Result};

pub(super) struct Start {
    pub state: RunState,
    /// On a resume, with the tokenizer and files of the checkpoint.
    pub source: ModelSource,
    /// `None` for a new run.
    pub checkpoint: Option<Location>,
    /// Whether this is a branch or a rollback, which supersedes any later checkpoints.
    pub is_turn: bool,
    /// The settings that differ from the checkpoint's.
    pub changes: Vec<String>,
}

pub(super) fn named_checkpoint(named: &Location) -> Result<Location> {
    let missing = || {
        Error::Input(format!(
            "{named} is no checkpoint; give a folder such as RUN/checkpoints/step-00000100"
        ))
    };
    run::checkpoint_at(named)?.ok_or_else(missing)
}

/// A name that does not depend on the working directory.
fn absolute(location: &Location) -> PathBuf {
    let name = location.describe();
    if location.is_in_object_store() {
        name
    } else {
        path::absolute(&name).unwrap_or(name)
    }
}

impl Start {
    /// Changes nothing in storage.
    pub(super) fn find(plan: &Plan) -> Result<Self> {
        let start = match (&plan.trainer.resume_from, plan.series.newest()?) {
            (None, None) => Self::anew(plan)?,
            (None, Some(newest)) => Self::at(plan, newest)?,
            (Some(named), newest) => Self::turn(plan, named, newest)?,
        };
        if let Some(checkpoint) = start
            .checkpoint
            .as_ref()
            .filter(|_| !start.changes.is_empty() && !plan.trainer.allow_change)
        {
            return Err(Error::Input(format!(
                "these settings differ from those of {checkpoint}: {}. Restore them, add --allow-change to go on with the \
                 new ones, or choose another --out for a new run",
                start.changes.join("; ")
            )));
        }
        Ok(start)
    }

    fn anew(plan: &Plan) -> Result<Self> {
        if let Some(elsewhere) = run::newest_of(&plan.folder.location())? {
            return Err(Error::Input(format!(
                "this run has saved {elsewhere}, and would now start again in {}; restore checkpoint.url, \
                 or move the run there with --resume-from {elsewhere}",
                plan.series.root()
            )));
        }
        let mut config = plan.resolved()?;
        config.optim.warmup.get_or_insert(config.run.steps / 20);
        let mut source = plan.source.clone();
        let known_len = if *source.weights() == Weights::Fresh {
            0
        } else {
            source.context_len
        };
        source.context_len = config.seq_len(source.model()).max(known_len);
        let state = RunState {
            data: plan.data.train.fingerprint(),
            config,
            ..RunState::default()
        };
        Ok(Self {
            state,
            source,
            checkpoint: None,
            is_turn: false,
            changes: Vec::new(),
        })
    }

    fn at(plan: &Plan, location: Location) -> Result<Self> {
        let checkpoint = Checkpoint::open(
            location.clone(),
            plan.trainer.config.checkpoint.memory_budget,
        )?;
        let mut state = RunState::of(&checkpoint)?.ok_or_else(|| {
            Error::Input(format!(
                "{location} holds weights but no run to resume; give it as --model of a new run"
            ))
        })?;
        changes::check_same_model(&plan.source, &checkpoint)?;

        let (mut config, data) = (plan.resolved()?, plan.data.train.fingerprint());
        config.optim.warmup = config.optim.warmup.or(state.config.optim.warmup);
        let mut changes = changes::between(&state.config, &config);
        let (old_len, new_len) = (
            state.config.seq_len(plan.source.model()),
            config.seq_len(plan.source.model()),
        );
        // Samples of another length are numbered anew; this keeps the place in the epoch.
        let mut position = state.position();
        position
            .by_source
            .values_mut()
            .for_each(|count| *count = count.saturating_mul(old_len as u64) / new_len as u64);
        state.move_to(position);
        let mut source = plan.source.clone().saved_in(&checkpoint)?;
        source.context_len = source.context_len.max(new_len);
        if data != state.data {
            changes.push(format!(
                "the training data was {} and is {data}",
                state.data
            ));
        }
        if config.data.tokenizer.is_some() {
            source = plan
                .source
                .tokenizer()
                .into_iter()
                .try_fold(source, ModelSource::with_tokenizer)?;
        }
        state
            .changes
            .extend(changes.iter().map(|change| (state.step, change.clone())));
        Ok(Self {
            state: RunState {
                config,
                data,
                ..state
            },
            source,
            checkpoint: Some(location),
            is_turn: false,
            changes,
        })
    }

    fn turn(plan: &Plan, named: &Location, newest: Option<Location>) -> Result<Self> {
        let origin = Some(absolute(named));
        // The same command again goes on from where it got to, instead of turning back once more.
        match newest.clone().map(|newest| Self::at(plan, newest)) {
            Some(Ok(start)) if start.state.origin == origin && start.changes.is_empty() => {
                return Ok(start);
            }
            Some(Err(error))
                if error.damaged_file().is_some() && plan.series.steps()?.len() > 1 =>
            {
                return Err(error);
            }
            _ => {}
        }
        let checkpoint = named_checkpoint(named)?;
        let real = |location: &Location| {
            location
                .describe()
                .canonicalize()
                .unwrap_or_else(|_| location.describe())
        };
        if newest.is_some() && real(&checkpoint).parent() != Some(&real(plan.series.root())) {
            return Err(Error::Input(format!(
                "the run already has checkpoints, and {checkpoint} is not one of them; choose a new --out for a branch, \
                 or leave out --resume-from to resume"
            )));
        }
        let mut start = Self::at(plan, checkpoint)?;
        (start.state.origin, start.is_turn) = (origin, true);
        Ok(start)
    }
}
