//! The files of a run folder, and what shows that Ashloom wrote them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ashloom_store::{Location, Manifest, Series};

pub(crate) use super::paths::CHECKPOINTS;
use crate::config::nesting::is_too_deep;
use crate::{Error, Result, text};

pub(crate) const CONFIG: &str = "config.toml";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const LOCK: &str = ".lock";
pub(crate) const LOGS: &str = "logs";
pub(crate) const TENSORBOARD: &str = "tensorboard";
/// How the name of each rank's log starts.
pub(crate) const LOG_PREFIX: &str = "workerlog.";
/// How every `config.toml` that a run wrote starts.
pub(crate) const CONFIG_HEADER: &str = "# The resolved configuration.";

/// The text of the `config.toml` in `folder`, if it has one that can be read.
pub(crate) fn config_text(folder: &Location) -> Option<String> {
    let bytes = folder.join(CONFIG).read(text::LARGEST_SETTINGS).ok()?;
    text::decode(bytes, CONFIG)
        .ok()
        .filter(|text| !is_too_deep(text))
}

/// Whether `folder` has a `config.toml` that a run wrote.
pub(crate) fn has_own_config(folder: &Location) -> bool {
    config_text(folder).is_some_and(|text| text.starts_with(CONFIG_HEADER))
}

/// Whether a run has written to `folder`. A copy of a run's `config.toml` alone does not count,
/// because people start new runs from such copies.
pub(crate) fn is_run(folder: &Location) -> bool {
    let has = |name| {
        folder
            .list()
            .is_ok_and(|names| names.iter().any(|found| found == name))
    };
    if has_own_config(folder) && (has(METRICS) || has(CHECKPOINTS)) {
        return true;
    }
    let series = Series::new(folder.join(CHECKPOINTS));
    let steps = series.steps().unwrap_or_default();
    steps
        .iter()
        .rev()
        .any(|&step| Manifest::read(&series.at(step)).is_ok())
}

/// Whether the file's name is that of a rank's log.
pub(super) fn is_log_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().starts_with(LOG_PREFIX)
}

/// Whether `path` is, or lies in, one of the things that a run in `folder` writes. Both paths must
/// be spelled in the same way.
pub(crate) fn is_own_path(path: &Path, folder: &Path) -> bool {
    let Some(name) = path
        .strip_prefix(folder)
        .ok()
        .and_then(|rest| rest.iter().next())
    else {
        return false;
    };
    let name = name.to_string_lossy();
    let is_earlier_metrics = name
        .strip_prefix("metrics.")
        .and_then(|rest| rest.strip_suffix(".jsonl"))
        .is_some_and(|number| number.parse::<u32>().is_ok());
    is_earlier_metrics || [CONFIG, METRICS, LOGS, TENSORBOARD, CHECKPOINTS].contains(&&*name)
}

/// Refuses a folder in which a run would replace, or add to, someone else's files.
pub(super) fn check(folder: &Path) -> Result<()> {
    let location = Location::from(folder);
    let is_run = is_run(&location);
    let refuse = |name: &str| {
        Err(Error::Input(format!(
            "cannot use {} as the run folder: its {name} would be replaced, and no run of \
             Ashloom's wrote it; move that file, or choose another --out",
            folder.display()
        )))
    };

    // A run leaves a `config.toml` of someone else's as it is, but cannot begin without its own.
    let exists = |name: &str| folder.join(name).symlink_metadata().is_ok();
    if !is_run && exists(CONFIG) && !has_own_config(&location) {
        return refuse(CONFIG);
    }
    if exists(METRICS) && !(is_run && may_start_with(&folder.join(METRICS), r#"{"step":"#)) {
        return refuse(METRICS);
    }
    // The configuration is written under this name first.
    let temporary = format!("{CONFIG}.tmp");
    if exists(&temporary) && !may_start_with(&folder.join(&temporary), CONFIG_HEADER) {
        return refuse(&temporary);
    }
    // A run makes its lock before any log.
    let log = format!("{LOGS}/{LOG_PREFIX}0");
    if !is_run && exists(&log) && !exists(LOCK) {
        return refuse(&log);
    }

    // The model would be hidden, since a folder with checkpoints stands for the newest of them.
    if !is_run && Manifest::read(&location).is_ok() {
        return Err(Error::Input(format!(
            "cannot use {} as the run folder: it is a checkpoint; choose another --out",
            folder.display()
        )));
    }
    Ok(())
}

/// Whether the file starts with `expected`, as far as it goes. A kill may have cut it anywhere.
fn may_start_with(path: &Path, expected: &str) -> bool {
    let mut start = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(expected.len() as u64).read_to_end(&mut start));
    // A power cut can leave zeros in place of bytes that were never synced.
    read.is_ok() && (expected.as_bytes().starts_with(&start) || start.iter().all(|&byte| byte == 0))
}
