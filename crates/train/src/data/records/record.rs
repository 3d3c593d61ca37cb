//! One JSON object, or one row of a table, which knows where it came from.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use minijinja::Value;

use crate::{Error, Result};

pub(super) const MAX_RECORD_BYTES: usize = 256 << 20;
/// The most field names that a message lists.
pub(super) const MAX_LISTED_FIELDS: usize = 20;

pub(in crate::data) type Records = Box<dyn Iterator<Item = Result<Record>> + Send>;

pub(in crate::data) struct Record {
    /// A map in the chat template's own value type, which keeps the order of keys.
    pub(super) fields: Value,
    pub(super) path: Arc<Path>,
    /// What the file's format calls a record: "line", "record" or "row".
    pub unit: &'static str,
    /// The number of that line, record or row, from 1.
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

    /// Whether the record has this field, even as null.
    pub(in crate::data) fn has_key(&self, name: &str) -> bool {
        self.fields
            .get_attr(name)
            .is_ok_and(|value| !value.is_undefined())
    }

    /// A field that must be present and not null. `remedy` ends the message if it is not.
    pub(in crate::data) fn require(&self, name: &str, remedy: &str) -> Result<Value> {
        match self.get(name) {
            Some(value) => Ok(value),
            None if self.has_key(name) => Err(self.error(format!(
                "has null as `{name}`; fill it in, or leave the record out"
            ))),
            None => Err(self.error(format!("has the fields {}; {remedy}", self.field_names()))),
        }
    }

    /// The text in a field. A null gives the empty text.
    pub(in crate::data) fn text(&self, field: &str) -> Result<String> {
        let value = self.fields.get_attr(field).unwrap_or_default();
        match value.as_str() {
            Some(text) => Ok(text.to_owned()),
            None if value.is_none() => Ok(String::new()),
            None if value.is_undefined() => Err(self.error(format!(
                "has no field `{field}`, only {}; name the field of the text with --field, or \
                 add --format text to train on the file as it is",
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

/// The rest of a sentence about a record that is over [`MAX_RECORD_BYTES`].
pub(super) fn too_long() -> String {
    format!(
        "is longer than the limit of {} MiB; split that document",
        MAX_RECORD_BYTES >> 20
    )
}
