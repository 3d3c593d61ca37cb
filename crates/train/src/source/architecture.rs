//! Between an [`Architecture`] and its `config.json`.
//!
//! A [`Build`] function hides the architecture's type, so that a registry can hold many types and
//! choose one by the `model_type` in a file.

use ashloom_core::{Architecture, Model};
use serde_json::{Map, Value, json};

/// A checkpoint's manifest holds the configuration a few levels down, and JSON is read to a depth of 128.
const MAX_NESTING: usize = 100;

pub(crate) struct BuiltModel {
    pub model: Model,
    /// Every setting that the model's type reads, defaults included.
    pub settings: Map<String, Value>,
    /// What an export changes in the configuration, or why there can be no export.
    pub export_settings: ashloom_core::Result<Vec<(&'static str, Value)>>,
}

/// Builds one type of model from its `config.json`.
pub(crate) type Build = fn(&Value) -> Result<BuiltModel, String>;

/// The [`Build`] function of the type `A`.
pub(crate) fn build<A: Architecture>(config: &Value) -> Result<BuiltModel, String> {
    if nesting(config) > MAX_NESTING {
        return Err(format!(
            "it is nested more than {MAX_NESTING} levels deep; remove the key that is"
        ));
    }
    let architecture: A = serde_path_to_error::deserialize(config)
        .map_err(|error| format!("`{}` is wrong: {}", error.path(), error.inner()))?;
    let Some(settings) = settings_of(&architecture) else {
        return Err("a configuration must be a struct".into());
    };
    let model = architecture.build().map_err(|error| error.to_string())?;
    Ok(BuiltModel {
        model,
        settings,
        export_settings: architecture.export_settings(),
    })
}

/// The levels of arrays and objects in `value`.
fn nesting(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(nesting).max().unwrap_or(0),
        _ => 0,
    }
}

/// The `config.json` of a model that did not come from one.
pub(crate) fn config_of<A: Architecture>(architecture: &A) -> Value {
    // Without these keys, transformers would assume the ids of the original model's vocabulary.
    let mut config = json!({"bos_token_id": null, "eos_token_id": null});

    let defaults = default_settings::<A>();
    for (key, value) in settings_of(architecture).unwrap_or_default() {
        // For some keys transformers accepts a missing value but not a null, so a null is written
        // only where it overrides a default.
        let is_null_by_default = defaults
            .as_ref()
            .is_some_and(|defaults| defaults[&key].is_null());
        if value.is_null() && is_null_by_default {
            continue;
        }
        config[key] = value;
    }

    config["model_type"] = A::MODEL_TYPE.into();
    if let Some(class) = A::TRANSFORMERS_CLASS {
        config["architectures"] = json!([class]);
    }
    config
}

/// The architecture's fields, or `None` if it is not a struct.
fn settings_of<A: Architecture>(architecture: &A) -> Option<Map<String, Value>> {
    match serde_json::to_value(architecture) {
        Ok(Value::Object(settings)) => Some(settings),
        _ => None,
    }
}

/// The settings that an empty `config.json` gives, or `None` if the type requires a key.
fn default_settings<A: Architecture>() -> Option<Value> {
    let defaults = A::deserialize(json!({})).ok()?;
    serde_json::to_value(defaults).ok()
}

/// The `config.json` of the text part of a multimodal model.
pub(crate) type TextPart = fn(&Value) -> Result<Value, String>;

/// The [`TextPart`] function of the type `A`.
pub(crate) fn text_part<A: Architecture>(whole: &Value) -> Result<Value, String> {
    let mut config = match &whole["text_config"] {
        Value::Null => json!({}),
        stated @ Value::Object(_) => stated.clone(),
        _ => return Err("`text_config` must be an object".into()),
    };

    // transformers takes these from the whole model's configuration.
    for key in [
        "tie_word_embeddings",
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
    ] {
        if !whole[key].is_null() {
            config[key] = whole[key].clone();
        }
    }
    config["model_type"] = A::MODEL_TYPE.into();
    config["architectures"] = json!(Vec::from_iter(A::TRANSFORMERS_CLASS));
    Ok(config)
}
