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

use super::{Record, Records};
use crate::data::meter::Meter;
use crate::{Error, Result};

/// Few, since one row can be a book.
const ROWS_AT_A_TIME: usize = 32;

/// The crate panics on some damaged files.
fn guarded<T>(path: &Path, read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(ParquetError::General("bad data".into())));
    result.map_err(|error| {
        let cause = error
            .to_string()
            .replace("Parquet error: ", "")
            .replace("EOF: ", "");
        Error::Input(format!(
            "{} is no whole Parquet file ({cause}); download or make it again",
            path.display()
        ))
    })
}

pub(super) fn open(path: &Path, wanted: &[&str], meter: &Meter) -> Result<Records> {
    let file = File::open(path).map_err(Error::unreadable(path))?;
    let file_bytes = file.metadata().map_err(Error::unreadable(path))?.len();
    let reader = guarded(path, || SerializedFileReader::new(file))?;
    let about = reader.metadata().file_metadata();
    let (schema, row_bytes) = (about.schema(), file_bytes / about.num_rows().max(1) as u64);
    let columns: Vec<_> = schema
        .get_fields()
        .iter()
        .filter(|column| wanted.contains(&column.name()))
        .cloned()
        .collect();
    let (path, meter): (Arc<Path>, _) = (path.into(), meter.clone());
    if columns.is_empty() {
        // A record that shows which fields there are, for the message on the missing one.
        let fields =
            Value::from_pairs(schema.get_fields().iter().map(|column| (column.name(), ())));
        return Ok(Box::new(std::iter::once(Ok(Record {
            fields,
            path,
            place: ("row", 1),
            bytes: 0,
        }))));
    }
    let projection = Type::group_type_builder(schema.name())
        .with_fields(columns)
        .build();
    let rows = guarded(&path, || {
        RowIter::from_file_into(Box::new(reader)).project(Some(projection?))
    })?;
    let mut rows = rows.with_batch_size(ROWS_AT_A_TIME);
    Ok(Box::new((1..).map_while(move |number| {
        let row = guarded(&path, || rows.next().transpose()).transpose()?;
        meter.add(row_bytes);
        let mut bytes = 0;
        let fields = row.map(|row| of_row(&row, &mut bytes));
        Some(fields.map(|fields| Record {
            fields,
            path: path.clone(),
            place: ("row", number),
            bytes,
        }))
    })))
}

fn of_row(row: &Row, bytes: &mut usize) -> Value {
    Value::from_pairs(
        row.get_column_iter()
            .map(|(name, field)| (name.as_str(), of_field(field, bytes))),
    )
}

fn of_field(field: &Field, bytes: &mut usize) -> Value {
    let mut text = |text: &str| {
        *bytes += text.len();
        Value::from(text)
    };
    match field {
        Field::Null => ().into(),
        Field::Str(string) => text(string),
        Field::Bytes(data) => data
            .as_utf8()
            .map_or_else(|_| Value::from_bytes(data.data().into()), text),
        Field::Group(row) => of_row(row, bytes),
        Field::ListInternal(list) => list
            .elements()
            .iter()
            .map(|field| of_field(field, bytes))
            .collect(),
        Field::Bool(flag) => (*flag).into(),
        other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| Value::from(())),
    }
}
