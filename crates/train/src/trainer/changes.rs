//! Which differences between a checkpoint's run and the one asked for would alter its course.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_store::Checkpoint;
use serde_json::{Value, json};

use crate::source::MODEL;
use crate::{Error, ModelSource, Result, RunConfig};

/// The settings that decide a run's numbers. The layout, the micro-batch size, paths and saving do not.
fn decisive(config: &RunConfig) -> BTreeMap<String, Value> {
    let RunConfig {
        run, data, optim, ..
    } = config;
    let mut optim = optim.clone();
    optim.min_lr.get_or_insert(optim.lr / 10.0);
    let sections = json!({
        "run": {
            "steps": (optim.schedule != "constant").then_some(run.steps),
            "batch": run.batch, "seq_len": run.seq_len, "seed": run.seed, "precision": run.precision,
        },
        "data": {"validation": data.validation, "document_end": data.document_end},
        "optim": optim,
    });
    let mut settings = flattened(&sections);
    settings.remove("optim.max_skips");
    settings
}

/// By `section.key`.
pub(crate) fn flattened(sections: &Value) -> BTreeMap<String, Value> {
    let entries = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let of_section = |(section, keys): (String, Value)| {
        entries(&keys)
            .into_iter()
            .map(move |(key, value)| (format!("{section}.{key}"), value))
    };
    entries(sections).into_iter().flat_map(of_section).collect()
}

/// Each key whose values differ, with both.
pub(crate) fn differences<'a>(
    old: &'a BTreeMap<String, Value>,
    new: &'a BTreeMap<String, Value>,
) -> impl Iterator<Item = (&'a String, String, String)> {
    let show = |value: Option<&Value>| {
        value
            .filter(|value| !value.is_null())
            .map_or("unset".into(), Value::to_string)
    };
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter()
        .map(move |key| (key, show(old.get(key)), show(new.get(key))))
        .filter(|(_, old, new)| old != new)
}

fn described(old: &BTreeMap<String, Value>, new: &BTreeMap<String, Value>) -> Vec<String> {
    differences(old, new)
        .map(|(key, old, new)| format!("{key} was {old} and is {new}"))
        .collect()
}

pub(super) fn between(old: &RunConfig, new: &RunConfig) -> Vec<String> {
    described(&decisive(old), &decisive(new))
}

pub(super) fn check_same_model(source: &ModelSource, checkpoint: &Checkpoint) -> Result<()> {
    let saved = checkpoint
        .manifest()
        .metadata
        .get(MODEL)
        .unwrap_or(&Value::Null);
    let found = match source.settings_of(saved) {
        Some(settings) => described(
            &settings.into_iter().collect(),
            &source.settings.clone().into_iter().collect(),
        ),
        None => vec![format!(
            "model_type was {} and is {}",
            saved["model_type"],
            source.config()["model_type"]
        )],
    };
    if found.is_empty() {
        return Ok(());
    }
    Err(Error::Input(format!(
        "{} is a checkpoint of another model: {}. Give the same model to resume it, or another --out for a new run",
        checkpoint.folder(),
        found.join("; ")
    )))
}
