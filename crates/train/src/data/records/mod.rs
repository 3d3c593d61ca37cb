//! Files of records with named fields: JSON Lines and Parquet.
//!
//! Both formats are read as a stream of [`Record`]s, so the rest of the loader treats them alike
//! and never holds a whole file.

mod json_lines;
#[cfg(feature = "parquet")]
mod parquet;
mod record;

pub(super) use json_lines::has_a_record_per_line;
pub(super) use record::{EXAMPLE_FIELDS, Record, Records, TEXT_FIELD};

use super::files::{DataFile, Format};
use super::meter::Meter;
use crate::{Error, Result};

/// The records of a file. Fields other than `wanted_fields` may be left out.
#[cfg_attr(not(feature = "parquet"), expect(unused_variables))]
pub(super) fn open(file: &DataFile, wanted_fields: &[&str], meter: &Meter) -> Result<Records> {
    match file.format {
        #[cfg(feature = "parquet")]
        Format::Parquet => parquet::open(&file.path, wanted_fields, meter),
        Format::JsonLines => json_lines::open(&file.path, meter),
        _ => Err(Error::Input(format!(
            "{} cannot be read by this build; enable the `parquet` feature, or convert it to JSON \
             Lines",
            file.path.display()
        ))),
    }
}

/// Whether a file's first record is an example for fine-tuning.
pub(super) fn holds_examples(file: &DataFile) -> Result<bool> {
    // Looking into a pipe would use up its first record.
    if !file.format.has_records() || !file.path.is_file() {
        return Ok(false);
    }

    let mut wanted_fields = EXAMPLE_FIELDS.to_vec();
    wanted_fields.push(TEXT_FIELD);
    let mut records = open(file, &wanted_fields, &Meter::default())?;
    match records.next() {
        Some(first) => Ok(first?.is_example()),
        None => Ok(false),
    }
}
