//! Arrow's two formats: the stream, which `datasets` saves, and the file, also called Feather.
//!
//! One batch of rows is in memory at a time, so the writer's batch size decides the memory.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type,
    UInt32Type, UInt64Type,
};
use arrow_array::{Array, RecordBatch, RecordBatchReader, downcast_dictionary_array};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Field};
use minijinja::Value;

use super::columns::{catch_damage, json_value, record_of_nulls, struct_value};
use super::record::{Record, Records};
use crate::compression::open_seekable;
use crate::data::files::Format;
use crate::data::meter::Meter;
use crate::{Error, Result};

const FILE_MAGIC: [u8; 6] = *b"ARROW1";
/// How each message of a stream starts.
const MESSAGE_MAGIC: [u8; 4] = [0xff; 4];

type Batches = Box<dyn RecordBatchReader + Send>;

pub(super) fn open(path: &Path, wanted_fields: &[&str], meter: &Meter) -> Result<Records> {
    let file = open_seekable(path).map_err(Error::unreadable(path))?;
    let batches = catch_damage(path, Format::Arrow, || open_batches(file))?;

    let schema = batches.schema();
    let names = || schema.fields().iter().map(|field| field.name().as_str());
    let columns: Vec<usize> = names()
        .enumerate()
        .filter_map(|(index, name)| wanted_fields.contains(&name).then_some(index))
        .collect();
    if columns.is_empty() {
        return Ok(record_of_nulls(path, names()));
    }

    let mut rows = Rows {
        batches,
        columns,
        batch: RecordBatch::new_empty(schema),
        next_row: 0,
        path: path.into(),
        meter: meter.clone(),
        unmetered_bytes: path.metadata().map_err(Error::unreadable(path))?.len(),
        row_number: 0,
    };
    Ok(Box::new(std::iter::from_fn(move || {
        rows.next_record().transpose()
    })))
}

fn open_batches(mut file: File) -> Result<Batches, ArrowError> {
    let mut magic = [0; FILE_MAGIC.len()];
    file.read_exact(&mut magic)?;
    file.rewind()?;
    if magic == FILE_MAGIC {
        Ok(Box::new(FileReader::try_new(BufReader::new(file), None)?))
    } else if magic.starts_with(&MESSAGE_MAGIC) {
        Ok(Box::new(StreamReader::try_new(BufReader::new(file), None)?))
    } else {
        Err(ArrowError::IpcError("it does not start like one".into()))
    }
}

struct Rows {
    batches: Batches,
    /// The indices of the wanted columns.
    columns: Vec<usize>,
    batch: RecordBatch,
    /// An index into `batch`.
    next_row: usize,
    path: Arc<Path>,
    meter: Meter,
    /// How much of the file the meter has not counted yet.
    unmetered_bytes: u64,
    /// The number of the last row that was read.
    row_number: u64,
}

impl Rows {
    fn next_record(&mut self) -> Result<Option<Record>> {
        while self.next_row == self.batch.num_rows() {
            let Some(batch) = catch_damage(&self.path, Format::Arrow, || {
                self.batches.next().transpose()
            })?
            else {
                self.count(u64::MAX);
                return Ok(None);
            };
            self.batch = batch;
            self.next_row = 0;
        }

        let mut converter = Converter::default();
        let schema = self.batch.schema_ref();
        let fields = Value::from_pairs(self.columns.iter().map(|&column| {
            let field = schema.field(column);
            (
                field.name().as_str(),
                converter.value(field, self.batch.column(column), self.next_row),
            )
        }));
        self.next_row += 1;
        self.row_number += 1;
        self.count(converter.bytes as u64);
        Ok(Some(Record {
            fields,
            path: self.path.clone(),
            unit: "row",
            number: self.row_number,
            bytes: converter.bytes,
        }))
    }

    fn count(&mut self, bytes: u64) {
        let bytes = bytes.min(self.unmetered_bytes);
        self.unmetered_bytes -= bytes;
        self.meter.add(bytes);
    }
}

/// Turns the cells of one row into values.
#[derive(Default)]
struct Converter {
    /// About how large the values so far are.
    bytes: usize,
}

impl Converter {
    /// Item `index` of `array`, which `field` describes. A type that is not data, such as a date,
    /// becomes null.
    fn value(&mut self, field: &Field, array: &dyn Array, index: usize) -> Value {
        self.bytes += 1;
        if array.is_null(index) {
            return Value::from(());
        }
        match array.data_type() {
            DataType::Boolean => array.as_boolean().value(index).into(),
            DataType::Int8 => array.as_primitive::<Int8Type>().value(index).into(),
            DataType::Int16 => array.as_primitive::<Int16Type>().value(index).into(),
            DataType::Int32 => array.as_primitive::<Int32Type>().value(index).into(),
            DataType::Int64 => array.as_primitive::<Int64Type>().value(index).into(),
            DataType::UInt8 => array.as_primitive::<UInt8Type>().value(index).into(),
            DataType::UInt16 => array.as_primitive::<UInt16Type>().value(index).into(),
            DataType::UInt32 => array.as_primitive::<UInt32Type>().value(index).into(),
            DataType::UInt64 => array.as_primitive::<UInt64Type>().value(index).into(),
            DataType::Float32 => array.as_primitive::<Float32Type>().value(index).into(),
            DataType::Float64 => array.as_primitive::<Float64Type>().value(index).into(),
            DataType::Utf8 => self.text(field, array.as_string::<i32>().value(index)),
            DataType::LargeUtf8 => self.text(field, array.as_string::<i64>().value(index)),
            DataType::Utf8View => self.text(field, array.as_string_view().value(index)),
            DataType::Binary => self.binary(field, array.as_binary::<i32>().value(index)),
            DataType::LargeBinary => self.binary(field, array.as_binary::<i64>().value(index)),
            DataType::List(item) => self.list(item, &array.as_list::<i32>().value(index)),
            DataType::LargeList(item) => self.list(item, &array.as_list::<i64>().value(index)),
            DataType::FixedSizeList(item, _) => {
                self.list(item, &array.as_fixed_size_list().value(index))
            }
            DataType::Struct(fields) => {
                let columns = fields.iter().zip(array.as_struct().columns());
                struct_value(columns.map(|(field, column)| {
                    (field.name().as_str(), self.value(field, column, index))
                }))
            }
            DataType::Map(..) => {
                let entries = array.as_map().value(index);
                let mut cell = |column: usize, entry| {
                    self.value(&entries.fields()[column], entries.column(column), entry)
                };
                Value::from_pairs((0..entries.len()).map(|entry| (cell(0, entry), cell(1, entry))))
            }
            _ => downcast_dictionary_array! {
                array => match array.key(index) {
                    Some(key) => self.value(field, array.values(), key),
                    None => Value::from(()),
                },
                _ => Value::from(())
            },
        }
    }

    fn list(&mut self, item: &Field, items: &dyn Array) -> Value {
        (0..items.len())
            .map(|index| self.value(item, items, index))
            .collect()
    }

    fn binary(&mut self, field: &Field, bytes: &[u8]) -> Value {
        match std::str::from_utf8(bytes) {
            Ok(text) => self.text(field, text),
            Err(_) => Value::from_bytes(bytes.into()),
        }
    }

    fn text(&mut self, field: &Field, text: &str) -> Value {
        self.bytes += text.len();
        if field.extension_type_name() == Some("arrow.json") {
            json_value(text)
        } else {
            Value::from(text)
        }
    }
}
