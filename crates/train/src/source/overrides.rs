//! A run's `model.KEY` settings, applied to a `config.json`.
//!
//! Most just replace a key. The rotary settings have two spellings, though: transformers 4 wrote `rope_theta` beside
//! `rope_scaling`, and transformers 5 writes both within `rope_parameters`. An override in one spelling must not be hidden by
//! what the file says in the other.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Error, Result};

/// Unless it is empty, this hides all of `rope_parameters`.
const SCALING: &str = "rope_scaling";
const PARAMETERS: &str = "rope_parameters";

/// Each older key, with the places within a rotary object that would hide it. Gemma 3 has an object for each kind of layer.
const OLDER_KEYS: [(&str, &[&str]); 4] = [
    ("rope_theta", &["/rope_theta", "/full_attention/rope_theta"]),
    ("rope_local_base_freq", &["/sliding_attention/rope_theta"]),
    ("rotary_emb_base", &["/rope_theta"]),
    ("rotary_pct", &["/partial_rotary_factor"]),
];

pub(super) fn apply(config: &mut Value, overrides: &BTreeMap<String, Value>) -> Result<()> {
    for (key, value) in overrides {
        config[key] = value.clone();
    }

    let parameters = config[PARAMETERS].clone();
    let scaling = config.get_mut(SCALING).and_then(Value::as_object_mut);
    if let Some(scaling) = scaling.filter(|scaling| !scaling.is_empty()) {
        if overrides.contains_key(SCALING) {
            // A new scaling leaves the model its base, and the share of a head that it rotates.
            for key in ["rope_theta", "partial_rotary_factor"] {
                if let Some(value) = parameters.get(key) {
                    scaling.entry(key).or_insert(value.clone());
                }
            }
        } else if overrides.contains_key(PARAMETERS) && is_for_all_layers(&parameters) {
            return Err(Error::Input(format!(
                "`model.{PARAMETERS}` would have no effect, because this model has `{SCALING}`; set that or \
                 `model.rope_theta` instead"
            )));
        }
    }

    for (key, places) in OLDER_KEYS {
        let Some(value) = overrides.get(key) else {
            continue;
        };
        for object in [SCALING, PARAMETERS] {
            for place in places {
                if let Some(hiding) = config.pointer_mut(&format!("/{object}{place}")) {
                    *hiding = value.clone();
                }
            }
        }
    }
    Ok(())
}

fn is_for_all_layers(parameters: &Value) -> bool {
    let mut values = parameters
        .as_object()
        .into_iter()
        .flat_map(|object| object.values());
    values.any(|value| !value.is_object())
}
