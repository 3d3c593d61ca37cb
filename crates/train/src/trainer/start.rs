//! Where a run starts: from scratch, at its newest checkpoint, or at a checkpoint the user names.
//!
//! A named checkpoint of another run starts a branch, and an earlier checkpoint of this run starts
//! a rollback. The run records the name as its origin, so that a scheduler which repeats the same
//! command resumes the run instead of taking it back again.
//!
//! Nothing here writes to storage.

use ashloom_parallel::Weights;
use ashloom_store::{Checkpoint, Location};

use super::plan::{Plan, named_checkpoint};
use super::{changes, length};
use crate::run::{self, Exactness, RunState};
use crate::source::base::absolute_name;
use crate::{Error, ModelSource, Result, RunConfig};

pub(super) struct Start {
    pub state: RunState,
    /// The model; on a resume, with the tokenizer and files of the checkpoint.
    pub source: ModelSource,
    /// `None` for a new run.
    pub checkpoint: Option<Location>,
    /// A branch or a rollback supersedes any later checkpoints of the run.
    pub is_branch_or_rollback: bool,
    /// The settings that differ from the checkpoint's, in words.
    pub changes: Vec<String>,
    /// The checkpoint's own configuration.
    pub earlier_config: Option<RunConfig>,
    /// Whether the checkpoint is one of this run's, and not the start of a branch.
    pub is_in_own_series: bool,
}

impl Start {
    pub(super) fn find(plan: &Plan) -> Result<Self> {
        let newest = plan.series.newest()?;
        let mut start = match (&plan.options.resume_from, newest) {
            (None, None) => Self::new_run(plan)?,
            (None, Some(newest)) => Self::resume(plan, newest)?,
            (Some(named), newest) => Self::branch_or_roll_back(plan, named, newest)?,
        };

        if let Some(checkpoint) = &start.checkpoint
            && !start.changes.is_empty()
            && !plan.options.allow_change
        {
            return Err(Error::Input(format!(
                "these settings differ from those of {checkpoint}: {}. Restore them, add --allow-change to go on with the \
                 new ones, or choose another --out for a new run",
                start.changes.join("; ")
            )));
        }
        start.source.end_tokens.extend(&plan.data.end_tokens);
        start.source.dpo = plan.choice.is_dpo.then(|| start.state.config.dpo.clone());
        start.state.frozen_model.clone_from(&plan.frozen_digest);
        start.state.exactness.clone_from(&plan.exactness);
        Ok(start)
    }

    fn new_run(plan: &Plan) -> Result<Self> {
        // The `config.toml` in the run folder may name another storage than this call does.
        if let Some(elsewhere) = run::newest_of(&plan.folder.location())? {
            return Err(Error::Input(format!(
                "this run has saved {elsewhere}, and would now start again in {}; restore checkpoint.url, \
                 or move the run there with --resume-from {elsewhere}",
                plan.series.root()
            )));
        }

        let mut config = plan.resolved_config()?;
        config.optim.warmup.get_or_insert(config.run.steps / 20);

        // Fresh weights learn only this run's sequence length; pretrained weights may know more.
        let mut source = plan.source.clone();
        let seq_len = config.seq_len(source.model());
        source.context_len = if *source.weights() == Weights::Fresh {
            seq_len
        } else {
            seq_len.max(source.context_len)
        };

        let state = RunState {
            data: plan.data.train.fingerprint(),
            reading: plan.data.reading,
            config,
            ..RunState::default()
        };
        Ok(Self {
            state,
            source,
            checkpoint: None,
            is_branch_or_rollback: false,
            changes: Vec::new(),
            earlier_config: None,
            is_in_own_series: false,
        })
    }

    fn resume(plan: &Plan, location: Location) -> Result<Self> {
        let budget = plan.config.checkpoint.memory_budget;
        let checkpoint = Checkpoint::open(location.clone(), budget)?;
        let Some(mut state) = RunState::of(&checkpoint)? else {
            return Err(Error::Input(format!(
                "{location} holds weights but no run to resume; give it as --model of a new run"
            )));
        };
        let mut changes = changes::of_model(&plan.source, &checkpoint)?;

        // The default warm-up was fixed when the run began, and does not follow a new `run.steps`.
        let mut config = plan.resolved_config()?;
        config.optim.warmup = config.optim.warmup.or(state.config.optim.warmup);

        let is_in_own_series = is_directly_in(&location, plan.series.root());
        if is_in_own_series {
            config.checkpoint.inherit(&state.config.checkpoint);
        } else {
            state.good_step = None;
        }
        // The first release recorded no first loss.
        state.first_loss = state.first_loss.or(state.loss);

        let old_seq_len = state.config.seq_len(plan.source.model());
        let new_seq_len = config.seq_len(plan.source.model());
        if !plan.data.holds_pairs {
            rescale_data_position(&mut state, old_seq_len, new_seq_len);
        }
        length::derive_steps(&mut config, new_seq_len, &plan.data, &state)?;

        changes.extend(changes::between(&state.config, &config));
        changes.extend(Exactness::changes(
            state.exactness.as_ref(),
            plan.exactness.as_ref(),
        ));
        let fingerprint = plan.data.train.fingerprint();
        if fingerprint != state.data {
            changes.push(format!(
                "the training data was {} and is {fingerprint}",
                state.data
            ));
        }
        if plan.frozen_digest != state.frozen_model {
            changes.push("the teacher or reference has other weights".into());
        }

        let keeps_best = is_in_own_series && config.checkpoint.keep_best;
        changes.extend(carry_best(plan, &mut state, keeps_best)?);

        let mut source = plan.source.clone().saved_in(&checkpoint)?;
        source.context_len = source.context_len.max(new_seq_len);
        // A tokenizer that the configuration names replaces the checkpoint's.
        if config.data.tokenizer.is_some()
            && let Some(tokenizer) = plan.source.tokenizer()
        {
            source = source.with_tokenizer(tokenizer)?;
        }

        for change in &changes {
            state.changes.push((state.step, change.clone()));
        }
        let earlier_config = std::mem::replace(&mut state.config, config);
        state.reading = plan.data.reading;
        state.data = fingerprint;
        Ok(Self {
            state,
            source,
            checkpoint: Some(location),
            is_branch_or_rollback: false,
            changes,
            earlier_config: Some(earlier_config),
            is_in_own_series,
        })
    }

    fn branch_or_roll_back(
        plan: &Plan,
        named: &Location,
        newest: Option<Location>,
    ) -> Result<Self> {
        let origin = Some(absolute_name(named));

        if let Some(newest) = &newest {
            match Self::resume(plan, newest.clone()) {
                // The same command again goes on from where it got to.
                Ok(start) if start.state.origin == origin && start.changes.is_empty() => {
                    return Ok(start);
                }
                // The caller falls back to the checkpoint before, which may have this origin.
                Err(error) if error.damaged_file().is_some() && plan.series.steps()?.len() > 1 => {
                    return Err(error);
                }
                _ => {}
            }
        }

        let checkpoint = named_checkpoint(named)?;
        if newest.is_some() && !is_directly_in(&checkpoint, plan.series.root()) {
            return Err(Error::Input(format!(
                "the run already has checkpoints, and {checkpoint} is not one of them; choose a new --out for a branch, \
                 or leave out --resume-from to resume"
            )));
        }

        let mut start = Self::resume(plan, checkpoint)?;
        start.state.origin = origin;
        start.is_branch_or_rollback = true;
        Ok(start)
    }
}

/// Forgets a best step that no longer counts. Returns a change if the reason is other validation data.
fn carry_best(plan: &Plan, state: &mut RunState, keeps_best: bool) -> Result<Option<String>> {
    let Some(best) = state.best.take().filter(|_| keeps_best) else {
        return Ok(None);
    };
    if best.data != plan.data.validation_fingerprint() {
        return Ok(Some(format!(
            "the validation data differs, so step {} is no longer kept as the best",
            best.step
        )));
    }
    // A rollback may go to a time whose best step has since made way for a better one.
    if plan.series.steps()?.contains(&best.step) {
        state.best = Some(best);
    }
    Ok(None)
}

/// Samples of another length are numbered anew, so the counts are scaled to keep each source's
/// place in its epoch.
fn rescale_data_position(state: &mut RunState, old_seq_len: usize, new_seq_len: usize) {
    let mut position = state.position();
    for samples in position.by_source.values_mut() {
        let tokens = samples.saturating_mul(old_seq_len as u64);
        *samples = tokens / new_seq_len as u64;
    }
    state.move_to(position);
}

/// Whether `folder` is the parent of `location`, once symbolic links are followed.
fn is_directly_in(location: &Location, folder: &Location) -> bool {
    let real_path = |location: &Location| {
        let name = location.describe();
        name.canonicalize().unwrap_or(name)
    };
    real_path(location).parent() == Some(&real_path(folder))
}
