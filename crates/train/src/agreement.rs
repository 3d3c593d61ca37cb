//! Checks that all processes of a job mean the same run.
//!
//! Each process reads its settings and files on its own, and a difference would hang the job or
//! train on the wrong data without a word. The processes compare a hash of their settings, and send
//! the settings themselves only to explain a mismatch.

use ashloom_parallel::Job;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::config::diff::{Difference, Settings, differences, flatten};
use crate::data::Data;
use crate::{Error, ModelSource, Result, RunConfig};

/// The settings that may differ between machines: paths, threads and devices.
const LOCAL_KEYS: [&str; 12] = [
    "distill.teacher",
    "dpo.reference",
    "run.model",
    "run.out",
    "run.threads",
    "run.device",
    "data.paths",
    "data.source",
    "data.cache",
    "data.tokenizer",
    "eval.paths",
    "eval.set",
];

/// `other_settings` is an object of whatever else the processes must agree on, or `null`.
pub(crate) fn check(
    job: &Job,
    config: &RunConfig,
    source: &ModelSource,
    data: &Data,
    other_settings: Value,
) -> Result<()> {
    let mut settings = shared_settings(config, source, other_settings);
    let validation: Vec<_> = data
        .validation
        .iter()
        .map(|set| (&set.name, set.data.fingerprint()))
        .collect();
    settings.insert("the data".into(), data.train.fingerprint().into());
    settings.insert("the validation data".into(), json!(validation));
    compare(job, settings)
}

/// [`check`] for a command whose data is described in `other_settings`.
pub(crate) fn check_settings(
    job: &Job,
    config: &RunConfig,
    source: &ModelSource,
    other_settings: Value,
) -> Result<()> {
    compare(job, shared_settings(config, source, other_settings))
}

fn compare(job: &Job, settings: Settings) -> Result<()> {
    let own_hash = xxh3_64(json!(settings).to_string().as_bytes());
    let hashes = job.exchange("comparing settings", own_hash)?;
    let Some(odd_rank) = hashes.iter().position(|&hash| hash != hashes[0]) else {
        return Ok(());
    };

    // The message compares two ranks, so only those two send their settings.
    let is_compared = job.index() == 0 || job.index() == odd_rank;
    let sent = if is_compared {
        settings
    } else {
        Settings::new()
    };
    let all_settings = job.exchange("showing settings", sent)?;

    let mut disagreements = Vec::new();
    for Difference { key, left, right } in differences(&all_settings[0], &all_settings[odd_rank]) {
        let name = key.replace("the.", "the ");
        disagreements.push(format!(
            "{name} is {left} on rank 0 and {right} on rank {odd_rank}"
        ));
    }
    Err(Error::Input(format!(
        "ranks disagree: {}. Give all the same command, files and run folder",
        disagreements.join("; ")
    )))
}

/// Everything that must be equal on all processes, by the name that a message gives it.
fn shared_settings(config: &RunConfig, source: &ModelSource, other_settings: Value) -> Settings {
    let mut settings = flatten(&json!(config));
    for key in LOCAL_KEYS {
        settings.remove(key);
    }
    settings.extend(flatten(
        &json!({"model": source.settings, "the": other_settings}),
    ));

    // What the local settings lead to must still agree.
    let device = config.run.device.to_string();
    let device_kind = device.split(':').next();
    let commit = source.pinned.as_ref().map(ToString::to_string);

    let mut add = |name: &str, value: Value| settings.insert(name.to_owned(), value);
    add("the version of Ashloom", env!("CARGO_PKG_VERSION").into());
    add("the kind of device", device_kind.into());
    add("the commit on the hub", commit.into());
    settings
}
