//! One reader for every container of records: JSON, CSV, TSV, Parquet and Arrow.
//!
//! Each is read as a stream of [`Record`]s, so the rest of the loader treats them alike and never
//! holds a whole file. The same records must give the same tokens in every container.

#[cfg(feature = "arrow")]
mod arrow;
#[cfg(any(feature = "arrow", feature = "parquet"))]
mod columns;
mod delimited;
mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod quotes;
mod record;

pub(super) use json::starts_like_records;
pub(super) use record::{Record, Records};

use super::files::{DataFile, Format};
use super::meter::Meter;
use crate::reading::Reading;
use crate::{Error, Result};

/// The records of a file. Fields other than `wanted_fields` may be left out.
#[cfg_attr(not(feature = "parquet"), expect(unused_variables))]
pub(super) fn open(
    file: &DataFile,
    wanted_fields: &[&str],
    reading: Reading,
    meter: &Meter,
) -> Result<Records> {
    let path = &file.path;
    match file.format {
        Format::Json => json::open(path, meter),
        Format::Csv => delimited::open(path, b',', wanted_fields, meter),
        Format::Tsv => delimited::open(path, b'\t', wanted_fields, meter),
        #[cfg(feature = "parquet")]
        Format::Parquet => parquet::open(path, wanted_fields, reading, meter),
        #[cfg(feature = "arrow")]
        Format::Arrow => arrow::open(path, wanted_fields, meter),
        other => Err(Error::Input(format!(
            "{} cannot be read by this build; enable the `{}` feature, or convert it to JSON Lines",
            path.display(),
            other.to_string().to_lowercase()
        ))),
    }
}

/// The records of several files, one file after another.
pub(super) fn open_all<'a>(
    files: &'a [DataFile],
    wanted_fields: &'a [&str],
    reading: Reading,
    meter: &'a Meter,
) -> impl Iterator<Item = Result<Record>> + 'a {
    files.iter().flat_map(move |file| -> Records {
        match open(file, wanted_fields, reading, meter) {
            Ok(records) => records,
            Err(error) => Box::new(std::iter::once(Err(error))),
        }
    })
}
