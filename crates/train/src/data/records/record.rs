//! One line of JSON Lines or one row of Parquet, which knows where it came from.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use minijinja::Value;

use crate::{Error, Result};

/// The field that holds a document, unless the user names another.
pub(in crate::data) const TEXT_FIELD: &str = "text";
/// The fields of an example for fine-tuning.
pub(in crate::data) const EXAMPLE_FIELDS: [&str; 4] = ["messages", "prompt", "completion", "tools"];
/// The most field names that a message lists.
const MAX_LISTED_FIELDS: usize = 20;

pub(in crate::data) type Records = Box<dyn Iterator<Item = Result<Record>> + Send>;

pub(in crate::data) struct Record {
    /// A map in the chat template's own value type, which keeps the order of keys.
    pub(super) fields: Value,
    pub(super) path: Arc<Path>,
    /// What the file's format calls a record: "line" or "row".
    pub(super) unit: &'static str,
    /// The number of that line or row, from 1.
    pub(super) number: u64,
    /// About how much memory the record takes.
    pub bytes: usize,
}

impl Record {
    /// A field that is present and not null.
    pub(in crate::data) fn get(&self, name: &str) -> Option<Value> {
        let value = self.fields.get_attr(name).ok()?;
        if value.is_undefined() || value.is_none() {
            return None;
        }
        Some(value)
    }

    /// Whether this is an example for fine-tuning rather than a document.
    pub(super) fn is_example(&self) -> bool {
        let has = |name| self.get(name).is_some();
        let is_whole_example = has("messages") || (has("prompt") && has("completion"));
        // Half an example counts too, so that the user's error message is about the missing half.
        let is_half_example = (has("prompt") || has("completion")) && !has(TEXT_FIELD);
        is_whole_example || is_half_example
    }

    /// The text in a field. A null gives the empty text.
    pub(in crate::data) fn text(&self, field: &str) -> Result<String> {
        let value = self.fields.get_attr(field).unwrap_or_default();
        match value.as_str() {
            Some(text) => Ok(text.to_owned()),
            None if value.is_none() => Ok(String::new()),
            None if value.is_undefined() => Err(self.error(format!(
                "has no field `{field}`, only {}; name the field of the text with --field",
                self.field_names()
            ))),
            None => Err(self.error(format!(
                "has a {} as `{field}`; make it a string, or name another field with --field",
                value.kind()
            ))),
        }
    }

    /// The names of the fields, as a list for a message.
    pub(in crate::data) fn field_names(&self) -> String {
        let mut names = Vec::new();
        if let Ok(keys) = self.fields.try_iter() {
            names.extend(keys.take(MAX_LISTED_FIELDS).map(|name| format!("`{name}`")));
        }
        if names.is_empty() {
            "empty braces".into()
        } else {
            names.join(", ")
        }
    }

    /// The subject of a message about this record, such as `a.jsonl, line 3,`.
    pub(in crate::data) fn origin(&self) -> String {
        format!("{}, {} {},", self.path.display(), self.unit, self.number)
    }

    /// An error whose message is this record's origin followed by `problem`.
    pub(in crate::data) fn error(&self, problem: impl Display) -> Error {
        Error::Input(format!("{} {problem}", self.origin()))
    }
}
