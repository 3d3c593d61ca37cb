//! Which differences between a checkpoint's run and the run asked for would alter its course.
//!
//! A changed setting needs `--allow-change`. A changed model is refused, unless only its handling of
//! positions differs, which is how a context is extended.

use ashloom_store::Checkpoint;
use serde_json::{Value, json};

use crate::config::diff::{Difference, Settings, differences, flatten};
use crate::lora::{Adapters, adapters_in};
use crate::source::MODEL;
use crate::{Error, ModelSource, Result, RunConfig};

/// The settings of a model that decide how it sees positions, and change no weight's shape.
const POSITION_SETTINGS: [&str; 5] = [
    "max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "sliding_window",
];

/// The differences, in words, between the settings that decide the numbers of two runs.
pub(super) fn between(old: &RunConfig, new: &RunConfig) -> Vec<String> {
    let mut settings = [old, new].map(decisive_settings);
    // Unless it is stated, the last learning rate follows the peak, whose change is named already.
    if old.optim.min_lr.is_none() && new.optim.min_lr.is_none() {
        for settings in &mut settings {
            settings.remove("optim.min_lr");
        }
    }
    describe_changes(&settings[0], &settings[1])
}

/// The settings that decide a run's numbers. The layout, the micro-batch size, paths and the
/// settings for saving are not among them.
fn decisive_settings(config: &RunConfig) -> Settings {
    let RunConfig { run, data, .. } = config;

    // Stating the default is no change.
    let mut optim = config.optim.clone();
    optim.min_lr = Some(optim.final_lr());

    // The number of steps matters only through the learning-rate schedule.
    let steps = (optim.schedule != "constant").then_some(run.steps);

    let mut settings = flatten(&json!({
        "run": {
            "steps": steps,
            "batch": run.batch,
            "seq_len": run.seq_len,
            "seed": run.seed,
            "precision": run.precision,
        },
        "data": {"validation": data.validation, "document_end": data.document_end},
        "optim": optim,
        "dpo": {"beta": config.dpo.beta},
        "distill": {"temperature": config.distill.temperature, "hard_weight": config.distill.hard_weight},
    }));
    settings.remove("optim.max_skips");
    settings
}

fn describe_changes(old: &Settings, new: &Settings) -> Vec<String> {
    let describe = |Difference { key, left, right }| format!("{key} was {left} and is {right}");
    differences(old, new).into_iter().map(describe).collect()
}

/// The differences, in words, from the model in `checkpoint`. Any that make it another model are an
/// error.
pub(super) fn of_model(source: &ModelSource, checkpoint: &Checkpoint) -> Result<Vec<String>> {
    let metadata = &checkpoint.manifest().metadata;
    let saved_config = metadata.get(MODEL).unwrap_or(&Value::Null);

    let saved_adapters = adapters_in(checkpoint)?;
    let changes = match source.settings_of(saved_config) {
        Some(saved_settings) => {
            let old = Settings::from_iter(saved_settings);
            let new = Settings::from_iter(source.settings.clone());
            let mut changes = describe_changes(&old, &new);
            let is_allowed = |found: &Difference| POSITION_SETTINGS.contains(&found.key.as_str());
            match of_adapters(saved_adapters.as_ref(), source.adapters.as_ref()) {
                Ok(of_adapters) if differences(&old, &new).iter().all(is_allowed) => {
                    return Ok([changes, of_adapters].concat());
                }
                Ok(_) => {}
                Err(difference) => changes.push(difference),
            }
            changes
        }
        None => {
            let old = &saved_config["model_type"];
            let new = &source.config()["model_type"];
            vec![format!("model_type was {old} and is {new}")]
        }
    };

    Err(Error::Input(format!(
        "{} is a checkpoint of another model: {}. Give the same model to resume it. To start \
         from its weights with other settings, give it as --model of a run in another --out",
        checkpoint.folder(),
        changes.join("; ")
    )))
}

/// The differences in how adapters are trained. An error is a difference in what they are.
fn of_adapters(old: Option<&Adapters>, new: Option<&Adapters>) -> Result<Vec<String>, String> {
    let mut changes = Vec::new();
    match (old, new) {
        (None, None) => {}
        (Some(old), Some(new)) if old.computes_like(new) => {
            if old.dropout != new.dropout {
                changes.push(format!(
                    "lora.dropout was {} and is {}",
                    old.dropout, new.dropout
                ));
            }
            if old.whole != new.whole {
                changes.push("lora.train_whole selects other modules".into());
            }
        }
        _ => {
            return Err(format!(
                "it has {}, and this run {}",
                Adapters::describe(old),
                Adapters::describe(new)
            ));
        }
    }
    Ok(changes)
}
