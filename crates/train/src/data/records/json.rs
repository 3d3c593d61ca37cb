//! JSON records, in any of the three ways that people save them.
//!
//! | layout | how it starts |
//! |---|---|
//! | an array of objects, as `json.dump` writes | `[` |
//! | indented objects one after another, as `jq` writes | a line that is only `{` |
//! | JSON Lines | anything else |
//!
//! Only the text of the current record is held, so an array takes no more memory than JSON Lines.

use std::path::Path;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::de::IgnoredAny;

use super::record::{MAX_RECORD_BYTES, Record, Records, too_long};
use crate::data::meter::Meter;
use crate::text::TextReader;
use crate::{Error, Result};

/// Files that were joined end to end keep their byte-order marks.
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    Lines,
    Indented,
    /// Before an array's `[`, or after its `]`.
    OutsideArray,
    InsideArray,
}

struct JsonRecords {
    reader: TextReader,
    path: Arc<Path>,
    layout: Layout,
    /// Text that has been read from the file. The part before `start` is already parsed.
    buffer: String,
    start: usize,
    /// The line that `start` is on.
    line: u64,
    /// The number of records so far.
    count: u64,
}

pub(super) fn open(path: &Path, meter: &Meter) -> Result<Records> {
    let mut json = JsonRecords {
        reader: meter.open_text(path)?,
        path: path.into(),
        layout: Layout::Lines,
        buffer: String::new(),
        start: 0,
        line: 1,
        count: 0,
    };
    json.layout = json.find_layout()?;
    Ok(Box::new(std::iter::from_fn(move || {
        json.next_record().transpose()
    })))
}

/// Whether `start`, the beginning of a text, is JSON objects or an array of them as far as it goes.
pub(in crate::data) fn starts_like_records(start: &str) -> bool {
    let text = start.trim_start();
    let in_array = text.strip_prefix('[').map_or(text, str::trim_start);
    let starts_with_key = in_array
        .strip_prefix('{')
        .is_some_and(|rest| rest.trim_start().starts_with('"'));
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    starts_with_key
        && values
            .find_map(Result::err)
            .is_none_or(|error| error.is_eof())
}

impl JsonRecords {
    fn find_layout(&mut self) -> Result<Layout> {
        if self.peek()? == Some('[') {
            return Ok(Layout::OutsideArray);
        }
        let first_line_len = self.read_line()?;
        Ok(if self.unread()[..first_line_len].trim() == "{" {
            Layout::Indented
        } else {
            Layout::Lines
        })
    }

    fn next_record(&mut self) -> Result<Option<Record>> {
        if !self.skip_to_record()? {
            return Ok(None);
        }
        self.count += 1;
        let (unit, number) = match self.layout {
            Layout::Lines => ("line", self.line),
            _ => ("record", self.count),
        };
        let mut record = Record {
            fields: Value::UNDEFINED,
            path: self.path.clone(),
            unit,
            number,
            bytes: 0,
        };

        let parsed = match self.layout {
            Layout::Lines => self.parse_line()?,
            _ => self.parse_value()?,
        };
        (record.fields, record.bytes) = parsed.map_err(|problem| record.error(problem))?;
        if record.fields.kind() != ValueKind::Map {
            return Err(record
                .error(r#"is no JSON object; write each record as one, such as {"text": "..."}"#));
        }
        self.advance(record.bytes);
        Ok(Some(record))
    }

    /// Moves past white space and an array's punctuation. Returns false at the end of the file.
    fn skip_to_record(&mut self) -> Result<bool> {
        loop {
            let next = self.peek()?;
            match (self.layout, next) {
                (Layout::Lines | Layout::Indented, _) | (Layout::OutsideArray, None) => {
                    return Ok(next.is_some());
                }
                (Layout::OutsideArray, Some('[')) => {
                    self.advance(1);
                    self.layout = Layout::InsideArray;
                    if !matches!(self.peek()?, None | Some(']')) {
                        return Ok(true);
                    }
                }
                (Layout::InsideArray, Some(',')) => {
                    self.advance(1);
                    // A comma may be left before the bracket when the last record is deleted.
                    if !matches!(self.peek()?, None | Some(']')) {
                        return Ok(true);
                    }
                }
                (Layout::InsideArray, Some(']')) => {
                    self.advance(1);
                    self.layout = Layout::OutsideArray;
                }
                (Layout::InsideArray, None) => {
                    return Err(self
                        .error("ends before its array's `]`; it is cut short, so copy it again"));
                }
                (Layout::InsideArray, Some(_)) => {
                    return Err(self.error("lacks a `,` or `]` after a record; add it"));
                }
                (Layout::OutsideArray, Some(_)) => {
                    return Err(self.error("goes on after its array's `]`; remove the rest"));
                }
            }
        }
    }

    /// The value on the next line, and the line's length. The inner error is the rest of a sentence
    /// about the record.
    fn parse_line(&mut self) -> Result<Result<(Value, usize), String>> {
        let len = self.read_line()?;
        if len > MAX_RECORD_BYTES {
            return Ok(Err(too_long()));
        }
        Ok(
            match serde_json::from_str(self.unread()[..len].trim_end()) {
                Ok(value) => Ok((value, len)),
                // The parser saw only this line, so its own line number would mislead.
                Err(error) => Err(format!(
                    "is not valid JSON ({}); write one whole object on each line",
                    error.to_string().replace("line 1 ", "")
                )),
            },
        )
    }

    /// As [`JsonRecords::parse_line`], for a value on any number of lines.
    fn parse_value(&mut self) -> Result<Result<(Value, usize), String>> {
        loop {
            let mut values = serde_json::Deserializer::from_str(self.unread()).into_iter();
            let error = match values.next() {
                Some(Ok(value)) => return Ok(Ok((value, values.byte_offset()))),
                Some(Err(error)) => error,
                None => return Ok(Err("is missing; copy the file again".into())),
            };

            let len = self.unread().len();
            if error.is_eof() && len > MAX_RECORD_BYTES {
                return Ok(Err(too_long()));
            }
            // Doubling the text keeps the cost of parsing a long record again and again linear.
            if error.is_eof() {
                while self.unread().len() < (2 * len).min(MAX_RECORD_BYTES + 1)
                    && self.read_more()?
                {}
                if self.unread().len() > len {
                    continue;
                }
            }

            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            let line = self.line + error.line() as u64 - 1;
            return Ok(Err(format!(
                "is not valid JSON ({cause} at line {line}); correct it there"
            )));
        }
    }

    /// Reads on until the next line is whole or over the limit, and returns its length.
    fn read_line(&mut self) -> Result<usize> {
        let mut searched = 0;
        loop {
            if let Some(newline) = self.unread()[searched..].find('\n') {
                return Ok(searched + newline);
            }
            searched = self.unread().len();
            // The file's last line need not end in a newline.
            if searched > MAX_RECORD_BYTES || !self.read_more()? {
                return Ok(searched);
            }
        }
    }

    /// Moves to the next character that is not white space, and returns it.
    fn peek(&mut self) -> Result<Option<char>> {
        loop {
            let unread = self.unread();
            let rest = unread
                .trim_start_matches(|next: char| next.is_whitespace() || next == BYTE_ORDER_MARK);
            let next = rest.chars().next();
            self.advance(unread.len() - rest.len());
            if next.is_some() || !self.read_more()? {
                return Ok(next);
            }
        }
    }

    fn unread(&self) -> &str {
        &self.buffer[self.start..]
    }

    fn advance(&mut self, len: usize) {
        self.line += self.unread()[..len].matches('\n').count() as u64;
        self.start += len;
    }

    /// Drops the parsed text and reads another chunk. Returns false at the end of the file.
    fn read_more(&mut self) -> Result<bool> {
        self.buffer.drain(..self.start);
        self.start = 0;
        self.reader.read_into(&mut self.buffer)
    }

    fn error(&self, problem: &str) -> Error {
        Error::Input(format!(
            "{}, line {}, {problem}",
            self.path.display(),
            self.line
        ))
    }
}
