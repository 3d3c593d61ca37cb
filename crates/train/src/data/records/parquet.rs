//! Parquet: one record in each row. Only the wanted columns are decoded.

use std::path::Path;
use std::sync::Arc;

use minijinja::Value;
use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::{SchemaDescriptor, Type};

use super::columns::{catch_damage, json_value, record_of_nulls, struct_value};
use super::record::{Record, Records};
use crate::compression::open_seekable;
use crate::data::files::Format;
use crate::data::meter::Meter;
use crate::reading::Reading;
use crate::{Error, Result};

/// Rows are decoded only a few at a time, since one row can be a book.
const ROWS_AT_A_TIME: usize = 32;

pub(super) fn open(
    path: &Path,
    wanted_fields: &[&str],
    reading: Reading,
    meter: &Meter,
) -> Result<Records> {
    let file = open_seekable(path).map_err(Error::unreadable(path))?;
    let file_bytes = path.metadata().map_err(Error::unreadable(path))?.len();
    let reader = catch_damage(path, Format::Parquet, || SerializedFileReader::new(file))?;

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
        return Ok(record_of_nulls(
            path,
            schema.get_fields().iter().map(|column| column.name()),
        ));
    }

    let json_columns = json_columns(metadata.schema_descr());
    let projection = Type::group_type_builder(schema.name())
        .with_fields(columns)
        .build();
    let rows = catch_damage(path, Format::Parquet, || {
        RowIter::from_file_into(Box::new(reader)).project(Some(projection?))
    })?;

    let mut rows = Rows {
        rows: rows.with_batch_size(ROWS_AT_A_TIME),
        path: path.into(),
        meter: meter.clone(),
        bytes_per_row,
        row_number: 0,
        json_columns,
        reading,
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
    json_columns: Vec<Vec<String>>,
    reading: Reading,
}

impl Rows {
    fn next_record(&mut self) -> Result<Option<Record>> {
        let Some(row) = catch_damage(&self.path, Format::Parquet, || self.rows.next().transpose())?
        else {
            return Ok(None);
        };
        self.row_number += 1;
        self.meter.add(self.bytes_per_row);

        let mut converter = Converter {
            json_columns: &self.json_columns,
            reading: self.reading,
            names: Vec::new(),
            bytes: 0,
        };
        let fields = row
            .get_column_iter()
            .map(|(name, field)| (name.as_str(), converter.named(name, field)));
        let fields = Value::from_pairs(fields);
        Ok(Some(Record {
            fields,
            path: self.path.clone(),
            unit: "row",
            number: self.row_number,
            bytes: converter.bytes,
        }))
    }
}

/// The columns whose type is JSON, each as the names of the fields that lead to it.
fn json_columns(schema: &SchemaDescriptor) -> Vec<Vec<String>> {
    // Parquet spells a list as two more levels, which a row does not show.
    let is_list_level = |name: &str| matches!(name, "list" | "element" | "item");
    let mut paths = Vec::new();
    for column in schema.columns() {
        if column.converted_type() == ConvertedType::JSON {
            let mut names = column.path().parts().to_vec();
            names.retain(|name| !is_list_level(name));
            paths.push(names);
        }
    }
    paths
}

/// Turns the fields of one row into values.
struct Converter<'a> {
    json_columns: &'a [Vec<String>],
    reading: Reading,
    /// The names of the fields that lead to the current one.
    names: Vec<&'a str>,
    /// About how large the values so far are.
    bytes: usize,
}

impl<'a> Converter<'a> {
    fn named(&mut self, name: &'a str, field: &'a Field) -> Value {
        self.names.push(name);
        let value = self.value(field);
        self.names.pop();
        value
    }

    fn value(&mut self, field: &'a Field) -> Value {
        let is_current = self.reading == Reading::Current;
        self.bytes += 1;
        match field {
            Field::Null => Value::from(()),
            Field::Bool(flag) => Value::from(*flag),
            Field::Int(number) => Value::from(*number),
            Field::Long(number) => Value::from(*number),
            Field::Str(text) => self.text(text),
            Field::Bytes(bytes) => match bytes.as_utf8() {
                Ok(text) => self.text(text),
                Err(_) => Value::from_bytes(bytes.data().into()),
            },
            Field::Group(row) => {
                let fields = row
                    .get_column_iter()
                    .map(|(name, field)| (name.as_str(), self.named(name, field)));
                if is_current {
                    struct_value(fields)
                } else {
                    Value::from_pairs(fields)
                }
            }
            Field::ListInternal(list) => list
                .elements()
                .iter()
                .map(|item| self.value(item))
                .collect(),
            Field::MapInternal(map) if is_current => {
                let entries = map.entries().iter();
                Value::from_pairs(entries.map(|(key, value)| (self.value(key), self.value(value))))
            }
            // Other numbers print as JSON. A field that does not, such as a date, becomes null.
            other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| Value::from(())),
        }
    }

    fn text(&mut self, text: &str) -> Value {
        self.bytes += text.len();
        let is_json = self.json_columns.iter().any(|path| *path == self.names);
        if is_json && self.reading == Reading::Current {
            json_value(text)
        } else {
            Value::from(text)
        }
    }
}
