//! Parquet: one record in each row. Only the wanted columns are decoded.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use minijinja::Value;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;

use super::record::{Record, Records};
use crate::data::meter::Meter;
use crate::{Error, Result};

/// Rows are decoded only a few at a time, since one row can be a book.
const ROWS_AT_A_TIME: usize = 32;

pub(super) fn open(path: &Path, wanted_fields: &[&str], meter: &Meter) -> Result<Records> {
    let file = File::open(path).map_err(Error::unreadable(path))?;
    let file_bytes = file.metadata().map_err(Error::unreadable(path))?.len();
    let reader = catch_damage(path, || SerializedFileReader::new(file))?;

    let metadata = reader.metadata().file_metadata();
    let schema = metadata.schema();
    // Columns are not read front to back, so progress counts each row at the average size.
    let bytes_per_row = file_bytes / metadata.num_rows().max(1) as u64;

    let columns: Vec<_> = schema
        .get_fields()
        .iter()
        .filter(|column| wanted_fields.contains(&column.name()))
        .cloned()
        .collect();
    if columns.is_empty() {
        let record = record_of_nulls(path, schema);
        return Ok(Box::new(std::iter::once(Ok(record))));
    }

    let projection = Type::group_type_builder(schema.name())
        .with_fields(columns)
        .build();
    let rows = catch_damage(path, || {
        RowIter::from_file_into(Box::new(reader)).project(Some(projection?))
    })?;

    let mut rows = Rows {
        rows: rows.with_batch_size(ROWS_AT_A_TIME),
        path: path.into(),
        meter: meter.clone(),
        bytes_per_row,
        row_number: 0,
    };
    let records = std::iter::from_fn(move || rows.next_record().transpose());
    Ok(Box::new(records))
}

struct Rows {
    rows: RowIter<'static>,
    path: Arc<Path>,
    meter: Meter,
    bytes_per_row: u64,
    /// The number of the last row that was read.
    row_number: u64,
}

impl Rows {
    fn next_record(&mut self) -> Result<Option<Record>> {
        let Some(row) = catch_damage(&self.path, || self.rows.next().transpose())? else {
            return Ok(None);
        };
        self.row_number += 1;
        self.meter.add(self.bytes_per_row);

        let mut text_bytes = 0;
        let fields = row_to_value(&row, &mut text_bytes);
        Ok(Some(Record {
            fields,
            path: self.path.clone(),
            unit: "row",
            number: self.row_number,
            bytes: text_bytes,
        }))
    }
}

/// A stand-in for the first row of a file that has no wanted column. The message on the missing
/// field can then list the columns that the file does have.
fn record_of_nulls(path: &Path, schema: &Type) -> Record {
    let nulls = schema.get_fields().iter().map(|column| (column.name(), ()));
    Record {
        fields: Value::from_pairs(nulls),
        path: path.into(),
        unit: "row",
        number: 1,
        bytes: 0,
    }
}

/// Runs `read`, and reports its failure as a damaged file. The `parquet` crate panics on some
/// damaged files, so a panic counts as a failure too.
fn catch_damage<T>(path: &Path, read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let error = match catch_unwind(AssertUnwindSafe(read)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error,
        Err(_panic) => ParquetError::General("bad data".into()),
    };
    let cause = error
        .to_string()
        .replace("Parquet error: ", "")
        .replace("EOF: ", "");
    Err(Error::Input(format!(
        "{} is no whole Parquet file ({cause}); download or make it again",
        path.display()
    )))
}

/// Converts a row, and adds the length of its strings to `text_bytes`.
fn row_to_value(row: &Row, text_bytes: &mut usize) -> Value {
    let pairs = row
        .get_column_iter()
        .map(|(name, field)| (name.as_str(), field_to_value(field, text_bytes)));
    Value::from_pairs(pairs)
}

fn field_to_value(field: &Field, text_bytes: &mut usize) -> Value {
    match field {
        Field::Null => Value::from(()),
        Field::Bool(flag) => Value::from(*flag),
        Field::Str(text) => text_to_value(text, text_bytes),
        Field::Bytes(bytes) => match bytes.as_utf8() {
            Ok(text) => text_to_value(text, text_bytes),
            Err(_) => Value::from_bytes(bytes.data().into()),
        },
        Field::Group(row) => row_to_value(row, text_bytes),
        Field::ListInternal(list) => list
            .elements()
            .iter()
            .map(|element| field_to_value(element, text_bytes))
            .collect(),
        // Numbers print as JSON. A field that does not, such as a date, becomes null.
        other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| Value::from(())),
    }
}

fn text_to_value(text: &str, text_bytes: &mut usize) -> Value {
    *text_bytes += text.len();
    Value::from(text)
}
