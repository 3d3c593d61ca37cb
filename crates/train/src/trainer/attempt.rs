//! Trains from the newest checkpoint that is sound.
//!
//! An attempt finds its starting point and launches the ranks. If any rank finds the newest
//! checkpoint damaged, the first process moves that checkpoint aside, and all ranks make another
//! attempt from the checkpoint before. The only checkpoint of a run is never moved.

use std::path::Path;
use std::sync::Arc;

use ashloom_parallel::{BaseLink, EngineBuilder, LoadRules, Trace, Weights, launch};

use super::damage::{Damage, Outcome};
use super::divergence;
use super::plan::Plan;
use super::rank::rank_main;
use super::setup::Attempt;
use super::start::Start;
use super::summary::Summary;
use crate::progress::Progress;
use crate::{Error, Result};

/// Carries out `plan`. The `layout_warning` is shown with the other notes before the first step.
pub(super) fn run(plan: &Plan, layout_warning: Option<String>) -> Result<Summary> {
    let mut notes = plan.data.notes.clone();
    notes.extend(layout_warning);

    let Some(trace_path) = plan.options.trace_of_process(plan.job.index()) else {
        return attempt_until_sound(plan, notes, None);
    };
    let trace = create_trace(&trace_path)?;

    // The trace is finished even if training fails, but the error of training comes first.
    let trained = attempt_until_sound(plan, notes, Some(&trace));
    let finished = trace.finish();
    let summary = trained?;
    finished.map_err(Error::io("write", &trace_path))?;
    Ok(summary)
}

fn create_trace(path: &Path) -> Result<Arc<Trace>> {
    match Trace::create(path) {
        Ok(trace) => Ok(Arc::new(trace)),
        Err(error) => Err(Error::Input(format!(
            "cannot write the trace to {}: {error}; choose another path",
            path.display()
        ))),
    }
}

fn attempt_until_sound(
    plan: &Plan,
    mut notes: Vec<String>,
    trace: Option<&Arc<Trace>>,
) -> Result<Summary> {
    loop {
        let all_gather =
            |own_damage| Ok(plan.job.exchange("finding the checkpoint", own_damage)?);
        let outcome = match Damage::share(Start::find(plan), all_gather)? {
            Outcome::Done(start) => train_from(plan, &start, &notes, trace)?,
            Outcome::Damaged(damage) => Outcome::Damaged(damage),
        };
        match outcome {
            Outcome::Done(summary) => return Ok(summary),
            Outcome::Damaged(damage) => notes.push(fall_back(plan, damage)?),
        }
    }
}

/// One attempt: launches the ranks, unless no step is left to take.
fn train_from(
    plan: &Plan,
    start: &Start,
    notes: &[String],
    trace: Option<&Arc<Trace>>,
) -> Result<Outcome<Summary>> {
    let config = &start.state.config;
    let step = start.state.step;
    check_same_step(plan, step)?;

    let last_step = match plan.options.stop_after {
        Some(stop_after) => stop_after.min(config.run.steps),
        None => config.run.steps,
    };
    let has_stopped_early =
        start.state.reason_to_stop_early().is_some() && !start.is_branch_or_rollback;
    if step >= last_step || has_stopped_early {
        return already_finished(plan, start, notes).map(Outcome::Done);
    }

    let builder = engine_builder(plan, start, trace)?;
    let lr_schedule = plan.options.lr_schedule(config)?;
    let attempt = Attempt {
        plan,
        start,
        notes,
        lr_schedule: &*lr_schedule,
        last_step,
    };
    let mut outcomes = launch(config.parallel.ranks(), config.run.threads, |world| {
        rank_main(&attempt, &builder, world)
    })?;
    Ok(outcomes.swap_remove(0))
}

/// Refuses processes that would start from different steps.
fn check_same_step(plan: &Plan, own_step: u64) -> Result<()> {
    let steps = plan.job.exchange("comparing steps", own_step)?;
    match steps.iter().position(|&step| step != steps[0]) {
        Some(rank) => Err(Error::Input(format!(
            "rank 0 would go on from step {} and rank {rank} from step {}, so they do not see the same checkpoints; \
             use a folder that all ranks share, or an object store with checkpoint.url",
            steps[0], steps[rank]
        ))),
        None => Ok(()),
    }
}

/// Repeating the command of a finished run succeeds. A branch or rollback without steps is refused.
fn already_finished(plan: &Plan, start: &Start, notes: &[String]) -> Result<Summary> {
    let step = start.state.step;
    let checkpoint = match &start.checkpoint {
        Some(checkpoint) if !start.is_branch_or_rollback => checkpoint,
        _ => {
            return Err(Error::Input(format!(
                "the checkpoint is at step {step}, so no step is left to take; raise --steps or --stop-after"
            )));
        }
    };

    if divergence::is_ruined(&start.state) {
        let remedy = divergence::remedy(&start.state, &plan.series);
        return Err(Error::Diverged(format!(
            "training diverged, and ended at step {step}. {remedy}"
        )));
    }

    let is_shown = !plan.options.is_quiet && plan.job.index() == 0;
    let progress = Progress::new("step", 0, 1, is_shown);
    for note in notes {
        progress.say(note);
    }
    let reason = start.state.reason_to_stop_early();
    progress.say(&reason.unwrap_or_else(|| format!("the run is already at step {step}")));
    Ok(Summary::new(&start.state, checkpoint.clone()))
}

fn engine_builder(plan: &Plan, start: &Start, trace: Option<&Arc<Trace>>) -> Result<EngineBuilder> {
    let config = &start.state.config;
    let mut builder = plan
        .choice
        .apply(plan.options.engine_builder(&plan.source, config));
    builder = builder.training(|param| plan.training[param.index()].clone());

    if let Some(checkpoint) = &start.checkpoint {
        let mut rules = LoadRules::default();
        rules.budget = config.checkpoint.memory_budget;
        let (base, link) = find_base(plan, start, &rules)?;
        builder = builder
            .weights(Weights::Resume(checkpoint.clone()).on(base), rules)
            .base(link);
    } else {
        builder = builder.base(plan.source.link_to_base(
            &plan.training,
            &config.load_rules(),
            plan.job,
        )?);
    }
    for hook in &plan.options.micro_step_hooks {
        builder = builder.hook(hook.clone());
    }
    if let Some(trace) = trace {
        builder = builder.hook(trace.clone());
    }
    Ok(builder)
}

/// The base of the checkpoint to resume, if it has one: where the run's model is now, or else where it was.
fn find_base(
    plan: &Plan,
    start: &Start,
    rules: &LoadRules,
) -> Result<(Option<Weights>, Option<BaseLink>)> {
    let try_at = |name: Option<&str>| -> Result<_> {
        let source = start.source.clone().with_base_at(name)?;
        let link = source.link_to_base(&plan.training, rules, plan.job)?;
        Ok((source.weights().base().cloned(), link))
    };

    let current = plan.source.base_name();
    match try_at(current.as_deref()) {
        Err(error) if current != start.source.base_name() => try_at(None).map_err(|_| error),
        found => found,
    }
}

/// Moves the damaged checkpoint aside and returns a warning, or fails if the run cannot fall back.
fn fall_back(plan: &Plan, damage: Damage) -> Result<String> {
    let moved_to = if plan.job.index() == 0 {
        set_aside_newest(plan, &damage)?
    } else {
        None
    };
    let answers = plan.job.exchange("falling back", moved_to)?;
    let Some(moved_to) = &answers[0] else {
        return Err(Error::Input(damage.message));
    };

    // The message ends with advice to restore the file, which falling back makes needless.
    let problem = damage.message.split(". Restore").next().unwrap_or_default();
    Ok(format!(
        "warning: {problem}; moved it to {moved_to} and fell back to the checkpoint before"
    ))
}

/// Moves the newest checkpoint aside if it holds the damaged file and an older checkpoint exists.
/// Returns where the checkpoint went.
fn set_aside_newest(plan: &Plan, damage: &Damage) -> Result<Option<String>> {
    let steps = plan.series.steps()?;
    let [.., _older, newest] = steps[..] else {
        return Ok(None);
    };
    if !damage.file.starts_with(plan.series.at(newest).describe()) {
        return Ok(None);
    }
    let moved_to = plan.series.set_aside(newest, "damaged")?;
    Ok(Some(moved_to.to_string()))
}
