//! Where a run starts: anew, at its newest checkpoint, or at one that the user names.

use std::path::{self, Path, PathBuf};

use ashloom_parallel::Weights;
use ashloom_store::{Checkpoint, MANIFEST};

use super::{Plan, changes};
use crate::run::{self, RunState};
use crate::{Error, Result};

pub(super) struct Start {
    pub state: RunState,
    /// `None` for a new run.
    pub checkpoint: Option<PathBuf>,
    /// Whether this is a branch or a rollback, which supersedes any later checkpoints.
    pub is_turn: bool,
    /// The settings that differ from the checkpoint's.
    pub changes: Vec<String>,
}

/// The checkpoint at `named`, or the newest in that run folder.
fn checkpoint_at(named: &Path) -> Result<PathBuf> {
    match run::checkpoints_in(named)?.pop() {
        Some((_, newest)) => Ok(newest),
        None if named.join(MANIFEST).exists() => Ok(named.to_owned()),
        None => Err(Error::Input(format!(
            "{} is no checkpoint; give a folder such as RUN/checkpoints/step-00000100",
            named.display()
        ))),
    }
}

/// Checks the checkpoint to go on from before the run folder is made. A run under way may have pruned it since.
pub(super) fn check_named(named: &Path, out: &Path) -> Result<()> {
    if run::checkpoints_in(out)?.is_empty() { checkpoint_at(named).map(drop) } else { Ok(()) }
}

impl Start {
    /// Changes nothing on disk.
    pub(super) fn find(plan: &Plan) -> Result<Self> {
        let newest = plan.folder.checkpoints()?.pop().map(|(_, path)| path);
        let start = match (&plan.trainer.resume_from, newest) {
            (None, None) => Self::anew(plan)?,
            (None, Some(newest)) => Self::at(plan, newest)?,
            (Some(named), newest) => Self::turn(plan, named, newest)?,
        };
        if let Some(checkpoint) =
            start.checkpoint.as_ref().filter(|_| !start.changes.is_empty() && !plan.trainer.allow_change)
        {
            return Err(Error::Input(format!(
                "these settings differ from those of {}: {}. Restore them, add --allow-change to go on with the new ones, \
                 or choose another --out for a new run",
                checkpoint.display(),
                start.changes.join("; ")
            )));
        }
        Ok(start)
    }

    fn anew(plan: &Plan) -> Result<Self> {
        let mut config = plan.trainer.resolved(&plan.source)?;
        config.optim.warmup.get_or_insert(config.run.steps / 20);
        let known_len = if *plan.source.weights() == Weights::Fresh { 0 } else { plan.source.context_len };
        let state = RunState {
            context_len: config.seq_len(plan.source.model()).max(known_len),
            stop_tokens: plan.source.stop_tokens.clone(),
            data: plan.data.train.fingerprint(),
            config,
            ..RunState::default()
        };
        Ok(Self { state, checkpoint: None, is_turn: false, changes: Vec::new() })
    }

    fn at(plan: &Plan, path: PathBuf) -> Result<Self> {
        let checkpoint = Checkpoint::open(&path, plan.trainer.config.checkpoint.memory_budget)?;
        let mut state = RunState::of(&checkpoint)?.ok_or_else(|| {
            Error::Input(format!(
                "{} holds weights but no run to resume; give it as --model of a new run",
                path.display()
            ))
        })?;
        changes::check_same_model(&plan.source, &checkpoint)?;
        run::saved_tokenizer(&checkpoint)?;

        let (mut config, data) = (plan.trainer.resolved(&plan.source)?, plan.data.train.fingerprint());
        config.optim.warmup = config.optim.warmup.or(state.config.optim.warmup);
        let mut changes = changes::between(&state.config, &config);
        let (old_len, new_len) = (state.config.seq_len(plan.source.model()), config.seq_len(plan.source.model()));
        // Samples of another length are numbered anew; this keeps the place in the epoch.
        state.samples = state.samples * old_len as u64 / new_len as u64;
        if data != state.data {
            changes.push(format!("the training data was {} and is {data}", state.data));
            state.samples = 0;
        }
        state.changes.extend(changes.iter().map(|change| (state.step, change.clone())));
        let state = RunState { context_len: state.context_len.max(new_len), config, data, ..state };
        Ok(Self { state, checkpoint: Some(path), is_turn: false, changes })
    }

    fn turn(plan: &Plan, named: &Path, newest: Option<PathBuf>) -> Result<Self> {
        let origin = path::absolute(named).map_err(Error::unreadable(named))?;
        // The same command again goes on from where it got to, instead of turning back once more.
        let went_on = newest.clone().map(|newest| Self::at(plan, newest));
        match went_on {
            Some(Ok(start)) if start.state.origin.as_ref() == Some(&origin) && start.changes.is_empty() => {
                return Ok(start);
            }
            _ => {}
        }
        let checkpoint = checkpoint_at(named)?;
        let folder_of = |checkpoint: &Path| Some(checkpoint.canonicalize().ok()?.parent()?.to_owned());
        if newest.is_some_and(|newest| folder_of(&newest) != folder_of(&checkpoint)) {
            return Err(Error::Input(format!(
                "the run folder already has checkpoints, and {} is not one of them; choose a new --out for a branch, \
                 or leave out --resume-from to resume",
                checkpoint.display()
            )));
        }
        let mut start = Self::at(plan, checkpoint)?;
        (start.state.origin, start.is_turn) = (Some(origin), true);
        Ok(start)
    }
}
