//! Finds a run's checkpoints: its newest, its best, or that of a step.

use ashloom_store::{Budget, Checkpoint, Lease, Location, MANIFEST, Manifest, Series};

use super::state::RunState;
use crate::model_files::CONFIG_FILE;
use crate::outputs::run_folder::{self, CHECKPOINTS};
use crate::step_name::StepName;
use crate::{Error, Result};

/// The most steps that a message lists.
const MAX_LISTED_STEPS: usize = 20;

/// The checkpoints of a run whose folder, or `checkpoint.url`, is `run`.
pub(crate) fn series_in(run: &Location) -> Series {
    Series::new(run.join(CHECKPOINTS))
}

/// The checkpoints of the run in the folder `run`, wherever its configuration says that they are kept.
fn series_of(run: &Location) -> Result<Series> {
    let storage = match checkpoint_url_of(run) {
        Some(url) => Location::parse(&url)?,
        None => run.clone(),
    };
    Ok(series_in(&storage))
}

/// The newest checkpoint of the run in the folder `run`.
pub(crate) fn newest_of(run: &Location) -> Result<Option<Location>> {
    Ok(series_of(run)?.newest()?)
}

/// The `checkpoint.url` in the run's configuration, if there is one that can be read.
pub(crate) fn checkpoint_url_of(run: &Location) -> Option<String> {
    let config: toml::Table = run_folder::config_text(run)?.parse().ok()?;
    let url = config.get("checkpoint")?.get("url")?.as_str()?;
    Some(url.to_owned())
}

/// The checkpoint at `place`, the newest of the run there, or the one that it names as `RUN@STEP` or `RUN@best`.
pub(crate) fn checkpoint_at(place: &Location) -> Result<Option<Location>> {
    if let Some(checkpoint) = named_step(place)? {
        return Ok(Some(checkpoint));
    }

    let has_config = place.join(CONFIG_FILE).is_file()?;
    let is_checkpoint = if place.join(MANIFEST).is_file()? {
        // Other programs put a `manifest.json` of their own into an export or a run folder.
        let may_be_foreign = has_config || run_folder::is_run(place);
        !may_be_foreign || Manifest::read(place).is_ok()
    } else {
        // Without its manifest it is a damaged checkpoint, which the error of opening it should say.
        !has_config && Series::step_of(place.path()).is_some() && !place.list()?.is_empty()
    };
    if is_checkpoint {
        Ok(Some(place.clone()))
    } else {
        newest_of(place)
    }
}

/// The checkpoint that `place` names as `RUN@STEP` or `RUN@best`; `None` if it names no run in that way.
fn named_step(place: &Location) -> Result<Option<Location>> {
    let Some((run, name)) = place.path().to_str().and_then(StepName::split) else {
        return Ok(None);
    };
    // A file or a folder may have such a name itself.
    if place.is_file()? || !place.list()?.is_empty() {
        return Ok(None);
    }

    let run = place.with_path(run);
    let series = series_of(&run)?;
    let steps = series.steps()?;
    let Some(&newest) = steps.last() else {
        return Ok(None);
    };
    let step = match name {
        StepName::Number(step) => step,
        StepName::Best => best_step_in(series.at(newest))?.ok_or_else(|| {
            Error::Input(format!(
                "{run} has no best step, which needs a run with --keep-best and a validation; name a step as in \
                 {run}@{newest}"
            ))
        })?,
    };
    if steps.contains(&step) {
        return Ok(Some(series.at(step)));
    }

    let listed = &steps[steps.len().saturating_sub(MAX_LISTED_STEPS)..];
    let listed: Vec<_> = listed.iter().map(u64::to_string).collect();
    Err(Error::Input(format!(
        "{run} has no checkpoint of step {step}; name one of its steps, such as {}",
        listed.join(", ")
    )))
}

/// The best step of a run up to its `checkpoint`.
fn best_step_in(checkpoint: Location) -> Result<Option<u64>> {
    let _lease = Lease::for_reading(&checkpoint);
    let state = RunState::of(&Checkpoint::open(checkpoint, Budget::default())?)?;
    Ok(state.and_then(|state| state.best_step()))
}
