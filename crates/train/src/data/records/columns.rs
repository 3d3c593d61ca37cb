//! What the readers of Parquet and Arrow share.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use minijinja::Value;

use super::record::{Record, Records};
use crate::data::files::Format;
use crate::{Error, Result};

/// A stand-in for the rows of a file that has no wanted column. The message on the missing field can
/// then list the columns that the file does have.
pub(super) fn record_of_nulls<'a>(path: &Path, columns: impl Iterator<Item = &'a str>) -> Records {
    let record = Record {
        fields: Value::from_pairs(columns.map(|name| (name, ()))),
        path: path.into(),
        unit: "row",
        number: 1,
        bytes: 0,
    };
    Box::new(std::iter::once(Ok(record)))
}

/// A struct within a row, without its null fields.
///
/// A column's type has every field that any row has, and a row holds null for those that it was
/// written without. Leaving them out gives the record as it was in JSON.
pub(super) fn struct_value<'a>(fields: impl Iterator<Item = (&'a str, Value)>) -> Value {
    Value::from_pairs(fields.filter(|(_, value)| !value.is_none()))
}

/// The value of a column whose type is JSON. Text that is not JSON stays text.
pub(super) fn json_value(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| Value::from(text))
}

/// Runs `read`, and reports its failure as a damaged file. Both formats' crates panic on some damaged
/// files, so a panic counts as a failure too.
pub(super) fn catch_damage<T, E: Display>(
    path: &Path,
    format: Format,
    read: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(read)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error
            .to_string()
            .replace("Parquet error: ", "")
            .replace("EOF: ", ""),
        Err(_panic) => "bad data".into(),
    };
    Err(Error::Input(format!(
        "{} is no whole {format} file ({cause}); download or make it again",
        path.display()
    )))
}
