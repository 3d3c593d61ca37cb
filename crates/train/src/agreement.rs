//! The processes of a job read their settings and files each on their own, so they check that they found the same.

use std::collections::BTreeMap;

use ashloom_parallel::Job;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::data::Data;
use crate::trainer::changes::{differences, flattened};
use crate::{Error, ModelSource, Result, RunConfig};

/// `own` is whatever else all must agree on. Paths, threads and devices may differ between machines.
pub(crate) fn check(
    job: &Job,
    config: &RunConfig,
    source: &ModelSource,
    data: &Data,
    own: Value,
) -> Result<()> {
    let validation: Vec<_> = data
        .validation
        .iter()
        .map(|set| (&set.name, set.data.fingerprint()))
        .collect();
    let mut settings: BTreeMap<_, _> = flattened(&json!(config));
    let is_local = |key: &str| {
        let keys = [
            "run.model",
            "run.out",
            "run.threads",
            "run.device",
            "data.paths",
            "data.source",
            "data.cache",
        ];
        keys.contains(&key) || ["data.tokenizer", "eval.set"].contains(&key)
    };
    settings.retain(|key, _| !is_local(key));
    settings.extend(flattened(&json!({"model": source.settings, "the": own})));
    settings.extend([
        (
            "the version of Ashloom".into(),
            env!("CARGO_PKG_VERSION").into(),
        ),
        (
            "the kind of device".into(),
            config.run.device.to_string().split(':').next().into(),
        ),
        (
            "the commit on the hub".into(),
            source.pinned.as_ref().map(ToString::to_string).into(),
        ),
        ("the data".into(), data.train.fingerprint().into()),
        ("the validation data".into(), json!(validation)),
    ]);
    let digests = job.exchange(
        "comparing settings",
        xxh3_64(json!(settings).to_string().as_bytes()),
    )?;
    let Some(other) = digests.iter().position(|&digest| digest != digests[0]) else {
        return Ok(());
    };
    let all = job.exchange(
        "showing settings",
        if [0, other].contains(&job.index()) {
            settings
        } else {
            BTreeMap::new()
        },
    )?;
    let found: Vec<_> = differences(&all[0], &all[other])
        .map(|(key, first, second)| {
            format!(
                "{} is {first} on rank 0 and {second} on rank {other}",
                key.replace("the.", "the ")
            )
        })
        .collect();
    Err(Error::Input(format!(
        "ranks disagree: {}. Give all the same command, files and run folder",
        found.join("; ")
    )))
}
