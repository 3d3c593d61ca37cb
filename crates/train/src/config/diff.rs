//! Compares settings key by key, for messages that name what differs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// Values by their keys, such as `optim.lr`.
pub(crate) type Settings = BTreeMap<String, Value>;

/// A key and its two values, as a message shows them.
pub(crate) struct Difference {
    pub key: String,
    pub left: String,
    pub right: String,
}

/// Turns `{"section": {"key": value}}` into `{"section.key": value}`. Whatever is not an object of
/// objects is left out.
pub(crate) fn flatten(sections: &Value) -> Settings {
    let mut settings = Settings::new();
    for (section, entries) in sections.as_object().into_iter().flatten() {
        for (key, value) in entries.as_object().into_iter().flatten() {
            settings.insert(format!("{section}.{key}"), value.clone());
        }
    }
    settings
}

/// Each key whose values differ, in alphabetical order. A missing key equals `null`.
pub(crate) fn differences(left: &Settings, right: &Settings) -> Vec<Difference> {
    let keys: BTreeSet<_> = left.keys().chain(right.keys()).collect();

    let mut found = Vec::new();
    for key in keys {
        let left = show(left.get(key));
        let right = show(right.get(key));
        if left != right {
            found.push(Difference {
                key: key.clone(),
                left,
                right,
            });
        }
    }
    found
}

fn show(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => "unset".into(),
        Some(value) => value.to_string(),
    }
}
