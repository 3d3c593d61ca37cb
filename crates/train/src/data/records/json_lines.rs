//! JSON Lines: one JSON object on each line. Blank lines are skipped.

use std::path::Path;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::record::{Record, Records};
use crate::Result;
use crate::data::meter::Meter;
use crate::text::TextReader;

const MAX_LINE_BYTES: usize = 256 << 20;

struct JsonLines {
    reader: TextReader,
    path: Arc<Path>,
    /// Text that has been read from the file. The part before `line_start` is already parsed.
    buffer: String,
    line_start: usize,
    /// The number of the last line that was taken from the buffer.
    line_number: u64,
}

pub(super) fn open(path: &Path, meter: &Meter) -> Result<Records> {
    let mut lines = JsonLines {
        reader: meter.open_text(path)?,
        path: path.into(),
        buffer: String::new(),
        line_start: 0,
        line_number: 0,
    };
    let records = std::iter::from_fn(move || lines.next_record().transpose());
    Ok(Box::new(records))
}

/// Whether a file's first two lines are both records.
///
/// This tells a `.json` of data from a `.json` of settings, which has one object on any number of
/// lines.
pub(in crate::data) fn has_a_record_per_line(path: &Path) -> bool {
    let Ok(records) = open(path, &Meter::default()) else {
        return false;
    };
    records.take(2).take_while(Result::is_ok).count() == 2
}

impl JsonLines {
    fn next_record(&mut self) -> Result<Option<Record>> {
        while let Some(line_end) = self.read_line()? {
            // Files that were joined end to end keep their byte-order marks.
            let line = self.buffer[self.line_start..line_end]
                .trim_start_matches('\u{feff}')
                .trim_end();
            self.line_start = line_end;
            self.line_number += 1;
            if line.is_empty() {
                continue;
            }

            let mut record = Record {
                fields: Value::UNDEFINED,
                path: self.path.clone(),
                unit: "line",
                number: self.line_number,
                bytes: line.len(),
            };
            record.fields = parse_object(line).map_err(|problem| record.error(problem))?;
            return Ok(Some(record));
        }
        Ok(None)
    }

    /// Reads on until the next line is whole or over the limit, and returns where the line ends in
    /// the buffer. Returns `None` at the end of the file.
    fn read_line(&mut self) -> Result<Option<usize>> {
        let mut searched = self.line_start;
        loop {
            if let Some(newline) = self.buffer[searched..].find('\n') {
                return Ok(Some(searched + newline + 1));
            }

            // Drop the parsed lines before the buffer grows.
            self.buffer.drain(..self.line_start);
            self.line_start = 0;
            searched = self.buffer.len();

            if searched > MAX_LINE_BYTES || !self.reader.read_into(&mut self.buffer)? {
                // The file's last line need not end in a newline.
                return Ok((searched > 0).then_some(searched));
            }
        }
    }
}

/// The object on one line. An error is the rest of a sentence that starts with the line's origin.
fn parse_object(line: &str) -> Result<Value, String> {
    if line.trim_start().starts_with('[') {
        return Err("starts a JSON array; write one object per line, as `jq -c '.[]'` does".into());
    }
    if line.len() > MAX_LINE_BYTES {
        return Err(format!(
            "is longer than the limit of {} MiB; split that document",
            MAX_LINE_BYTES >> 20
        ));
    }

    match serde_json::from_str::<Value>(line) {
        Ok(fields) if fields.kind() == ValueKind::Map => Ok(fields),
        Ok(_) => Err(r#"is no JSON object; write one per line, such as {"text": "..."}"#.into()),
        // The parser saw only this line, so its own line number would mislead.
        Err(error) => Err(format!(
            "is not valid JSON ({}); write one whole object on each line",
            error.to_string().replace("line 1 ", "")
        )),
    }
}
