//! Files of records with named fields: JSON Lines and Parquet.

mod json_lines;
#[cfg(feature = "parquet")]
mod parquet;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

pub(super) use json_lines::has_a_record_per_line;
use minijinja::Value;

use super::files::{DataFile, Format};
use super::meter::Meter;
use crate::{Error, Result};

/// The most bytes in one line of JSON Lines.
const LARGEST_RECORD: usize = 256 << 20;
/// The field that holds a document, unless another is named.
pub(super) const TEXT: &str = "text";
/// The fields of an example for fine-tuning.
pub(super) const OF_EXAMPLES: [&str; 4] = ["messages", "prompt", "completion", "tools"];

pub(super) type Records = Box<dyn Iterator<Item = Result<Record>> + Send>;

pub(super) struct Record {
    /// In a template's type, which keeps the order of keys.
    fields: Value,
    path: Arc<Path>,
    /// Such as `("line", 3)`.
    place: (&'static str, u64),
    /// About how much memory it takes.
    pub bytes: usize,
}

/// The records of a file. Fields other than `wanted` may be left out.
#[cfg_attr(not(feature = "parquet"), expect(unused_variables))]
pub(super) fn open(file: &DataFile, wanted: &[&str], meter: &Meter) -> Result<Records> {
    match file.format {
        #[cfg(feature = "parquet")]
        Format::Parquet => parquet::open(&file.path, wanted, meter),
        Format::JsonLines => json_lines::open(&file.path, meter),
        _ => Err(Error::Input(format!(
            "{} cannot be read by this build; enable the `parquet` feature, or convert it to JSON Lines",
            file.path.display()
        ))),
    }
}

/// Whether a file's first record is an example for fine-tuning.
pub(super) fn holds_examples(file: &DataFile) -> Result<bool> {
    if !matches!(file.format, Format::JsonLines | Format::Parquet) || !file.path.is_file() {
        return Ok(false);
    }
    Ok(open(
        file,
        &[&OF_EXAMPLES[..], &[TEXT]].concat(),
        &Meter::default(),
    )?
    .next()
    .transpose()?
    .is_some_and(|first| first.is_example()))
}

impl Record {
    /// A field that is present and not null.
    pub(super) fn get(&self, name: &str) -> Option<Value> {
        self.fields
            .get_attr(name)
            .ok()
            .filter(|value| !value.is_undefined() && !value.is_none())
    }

    fn is_example(&self) -> bool {
        let [messages, prompt, completion, text] =
            ["messages", "prompt", "completion", TEXT].map(|name| self.get(name).is_some());
        // Half an example is one too, so that its message is about the missing half.
        messages || (prompt && completion) || ((prompt || completion) && !text)
    }

    /// The text in a field; empty if that is null.
    pub(super) fn text(&self, field: &str) -> Result<String> {
        let value = self.fields.get_attr(field).unwrap_or_default();
        match value.as_str() {
            Some(text) => Ok(text.to_owned()),
            None if value.is_none() => Ok(String::new()),
            None if value.is_undefined() => Err(self.refuse(format!(
                "has no field `{field}`, only {}; name the field of the text with --field",
                self.field_names()
            ))),
            None => Err(self.refuse(format!(
                "has a {} as `{field}`; make it a string, or name another field with --field",
                value.kind()
            ))),
        }
    }

    pub(super) fn field_names(&self) -> String {
        let names: Vec<_> = self
            .fields
            .try_iter()
            .into_iter()
            .flatten()
            .take(20)
            .map(|name| format!("`{name}`"))
            .collect();
        if names.is_empty() {
            "empty braces".into()
        } else {
            names.join(", ")
        }
    }

    /// Such as `a.jsonl, line 3,`.
    pub(super) fn origin(&self) -> String {
        format!(
            "{}, {} {},",
            self.path.display(),
            self.place.0,
            self.place.1
        )
    }

    pub(super) fn refuse(&self, problem: impl Display) -> Error {
        Error::Input(format!("{} {problem}", self.origin()))
    }
}
