//! CSV and TSV: a header with the names of the fields, and then a record in each row.
//!
//! Every value is a string. A value that stands for a list, such as `messages`, holds it as JSON.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use csv::{ReaderBuilder, StringRecord};
use minijinja::Value;

use super::quotes::QuoteCheck;
use super::record::{MAX_LISTED_FIELDS, MAX_RECORD_BYTES, Record, Records, too_long};
use crate::data::meter::Meter;
use crate::text::TextReader;
use crate::{Error, Result};

/// Spreadsheets save "CSV" with one of these, depending on the country.
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];

pub(super) fn open(
    path: &Path,
    usual_delimiter: u8,
    wanted_fields: &[&str],
    meter: &Meter,
) -> Result<Records> {
    let mut text = DecodedText {
        reader: Some(meter.open_text(path)?),
        chunk: String::new(),
        position: 0,
        bytes_of_row: 0,
        quotes: QuoteCheck::new(usual_delimiter),
        path: path.into(),
        error: None,
    };
    let delimiter = text.find_delimiter(usual_delimiter, wanted_fields)?;
    text.quotes = QuoteCheck::new(delimiter);

    let mut rows = Rows {
        csv: reader_of(text, delimiter),
        path: path.into(),
        header: Vec::new(),
        row: StringRecord::new(),
    };
    rows.read_header(wanted_fields)?;
    Ok(Box::new(std::iter::from_fn(move || {
        rows.next_record().transpose()
    })))
}

fn reader_of<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

/// The name of a column: the wanted field that it spells in any case, or else the cell as it is.
fn column_name(cell: &str, wanted_fields: &[&str]) -> String {
    let cell = cell.trim();
    let exact = wanted_fields.iter().find(|&&field| field == cell);
    let similar = wanted_fields
        .iter()
        .find(|field| field.eq_ignore_ascii_case(cell));
    exact.or(similar).map_or(cell, |field| field).to_owned()
}

struct Rows {
    csv: csv::Reader<DecodedText>,
    path: Arc<Path>,
    header: Vec<Value>,
    row: StringRecord,
}

impl Rows {
    fn read_header(&mut self, wanted_fields: &[&str]) -> Result<()> {
        if !self.read_row()? {
            return Ok(());
        }
        let names: Vec<String> = self
            .row
            .iter()
            .map(|cell| column_name(cell, wanted_fields))
            .collect();
        for field in wanted_fields {
            if names.iter().filter(|name| name == field).count() > 1 {
                return Err(self.error(&format!("has two columns named `{field}`; rename one")));
            }
        }
        if !names
            .iter()
            .any(|name| wanted_fields.contains(&name.as_str()))
        {
            let field = if let [only] = wanted_fields {
                only
            } else {
                "text"
            };
            let listed: Vec<String> = names
                .iter()
                .take(MAX_LISTED_FIELDS)
                .map(|name| format!("`{name}`"))
                .collect();
            return Err(self.error(&format!(
                "has no field `{field}`, only {}; name the field of the text with --field, remove any \
                 rows above the header, or add --format text to train on the file as it is",
                listed.join(", ")
            )));
        }
        self.header = names.into_iter().map(Value::from).collect();
        Ok(())
    }

    fn next_record(&mut self) -> Result<Option<Record>> {
        if !self.read_row()? {
            return Ok(None);
        }
        // Spreadsheets pad rows with empty cells.
        let columns = self.header.len();
        let has_extra_cells = self.row.iter().skip(columns).any(|cell| !cell.is_empty());
        if has_extra_cells || self.row.len() < columns {
            return Err(self.error(&format!(
                "has {} value(s) for the header's {columns}; put quotes around a value that holds \
                 the delimiter or a line break, or for plain text add --format text",
                self.row.len()
            )));
        }

        let cells = self.row.iter().map(Value::from);
        Ok(Some(Record {
            fields: Value::from_pairs(self.header.iter().cloned().zip(cells)),
            path: self.path.clone(),
            unit: "line",
            number: self.line(),
            bytes: self.row.as_slice().len(),
        }))
    }

    /// Reads the next row that is not blank. Returns false at the end of the file.
    fn read_row(&mut self) -> Result<bool> {
        loop {
            self.csv.get_mut().bytes_of_row = 0;
            let read = self.csv.read_record(&mut self.row);
            if let Some(error) = self.csv.get_mut().error.take() {
                return Err(error);
            }
            let has_row = read.map_err(|error| self.error(&error.to_string()))?;

            if !has_row || !self.row.as_slice().trim().is_empty() {
                return Ok(has_row);
            }
        }
    }

    fn line(&self) -> u64 {
        self.row.position().map_or(1, csv::Position::line)
    }

    fn error(&self, problem: &str) -> Error {
        Error::Input(format!(
            "{}, line {}, {problem}",
            self.path.display(),
            self.line()
        ))
    }
}

/// A file's text as the bytes that the `csv` crate reads.
struct DecodedText {
    /// `None` after the end of the file.
    reader: Option<TextReader>,
    chunk: String,
    position: usize,
    /// About how much has been read since the current row began.
    bytes_of_row: usize,
    quotes: QuoteCheck,
    path: Arc<Path>,
    /// An error that names its line, which the `csv` crate could only pass on as an I/O error.
    error: Option<Error>,
}

impl DecodedText {
    /// The first delimiter that gives the header a wanted column, and by default the `usual` one.
    fn find_delimiter(&mut self, usual: u8, wanted_fields: &[&str]) -> Result<u8> {
        // A pipe may deliver the header in pieces.
        while self.reader.is_some()
            && !self.chunk.trim_start().contains('\n')
            && self.chunk.len() < 1 << 20
        {
            self.read_more()?;
        }

        // Excel takes a first line such as `sep=;` as a statement of the delimiter.
        if let [b's', b'e', b'p', b'=', stated, b'\n', ..] = *self.chunk.as_bytes() {
            // The line break stays, so that lines keep their numbers.
            self.position = "sep=;".len();
            return Ok(stated);
        }

        let has_wanted_column = |&delimiter: &u8| {
            let header = reader_of(self.chunk.as_bytes(), delimiter)
                .into_records()
                .next();
            let is_wanted =
                |cell| wanted_fields.contains(&column_name(cell, wanted_fields).as_str());
            matches!(&header, Some(Ok(header)) if header.iter().any(is_wanted))
        };
        Ok([usual]
            .into_iter()
            .chain(DELIMITERS)
            .find(has_wanted_column)
            .unwrap_or(usual))
    }

    fn read_more(&mut self) -> Result<()> {
        if let Some(reader) = &mut self.reader
            && !reader.read_into(&mut self.chunk)?
        {
            self.reader = None;
        }
        Ok(())
    }

    fn read_checked(&mut self, buffer: &mut [u8]) -> Result<usize> {
        while self.position == self.chunk.len() && self.reader.is_some() {
            self.chunk.clear();
            self.position = 0;
            self.read_more()?;
        }

        let unread = &self.chunk.as_bytes()[self.position..];
        let bytes = &unread[..unread.len().min(buffer.len())];
        let checked = if unread.is_empty() {
            self.quotes.finish()
        } else {
            self.quotes.feed(bytes)
        };
        checked.map_err(|line| {
            Error::Input(format!(
                "{}, line {line}, opens a quote that is not closed at the end of its value; put \
                 quotes around the whole value, and write each quote inside it as two",
                self.path.display()
            ))
        })?;

        buffer[..bytes.len()].copy_from_slice(bytes);
        self.position += bytes.len();
        self.bytes_of_row += bytes.len();
        Ok(bytes.len())
    }
}

impl Read for DecodedText {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes_of_row > MAX_RECORD_BYTES {
            return Err(io::Error::other(too_long()));
        }
        self.read_checked(buffer).map_err(|error| {
            self.error = Some(error);
            io::ErrorKind::InvalidData.into()
        })
    }
}
