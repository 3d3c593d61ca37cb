use std::path::Path;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::{LARGEST_RECORD, Record, Records};
use crate::Result;
use crate::data::meter::Meter;
use crate::text::TextReader;

struct JsonLines {
    reader: TextReader,
    path: Arc<Path>,
    /// Read so far; from `start` on it is unused.
    text: String,
    start: usize,
    line: u64,
}

pub(super) fn open(path: &Path, meter: &Meter) -> Result<Records> {
    let mut lines = JsonLines {
        reader: meter.open_text(path)?,
        path: path.into(),
        text: String::new(),
        start: 0,
        line: 0,
    };
    Ok(Box::new(std::iter::from_fn(move || {
        lines.next_record().transpose()
    })))
}

/// Tells a `.json` of data from one of settings, which has one object on any number of lines.
pub(in crate::data) fn has_a_record_per_line(path: &Path) -> bool {
    open(path, &Meter::default())
        .is_ok_and(|records| records.take(2).take_while(Result::is_ok).count() == 2)
}

impl JsonLines {
    fn next_record(&mut self) -> Result<Option<Record>> {
        while let Some(end) = self.end_of_line()? {
            // Files that were joined end to end keep their byte-order marks.
            let line = self.text[self.start..end]
                .trim_start_matches('\u{feff}')
                .trim_end();
            (self.start, self.line) = (end, self.line + 1);
            if line.is_empty() {
                continue;
            }
            let mut record = Record {
                fields: Value::UNDEFINED,
                path: self.path.clone(),
                place: ("line", self.line),
                bytes: line.len(),
            };
            let problem = match line.trim_start().as_bytes() {
                [b'[', ..] => {
                    "starts a JSON array; write one object per line, as `jq -c '.[]'` does".into()
                }
                _ if line.len() > LARGEST_RECORD => {
                    format!(
                        "is longer than the limit of {} MiB; split that document",
                        LARGEST_RECORD >> 20
                    )
                }
                _ => match serde_json::from_str::<Value>(line) {
                    Ok(fields) if fields.kind() == ValueKind::Map => {
                        record.fields = fields;
                        return Ok(Some(record));
                    }
                    Ok(_) => {
                        r#"is no JSON object; write one per line, such as {"text": "..."}"#.into()
                    }
                    Err(error) => format!(
                        "is not valid JSON ({}); write one whole object on each line",
                        error.to_string().replace("line 1 ", "")
                    ),
                },
            };
            return Err(record.refuse(problem));
        }
        Ok(None)
    }

    /// Reads on until the next line is whole, or over the limit.
    fn end_of_line(&mut self) -> Result<Option<usize>> {
        let mut searched = self.start;
        loop {
            if let Some(at) = self.text[searched..].find('\n') {
                return Ok(Some(searched + at + 1));
            }
            self.text.drain(..std::mem::take(&mut self.start));
            searched = self.text.len();
            if searched > LARGEST_RECORD || !self.reader.read_into(&mut self.text)? {
                return Ok((searched > 0).then_some(searched));
            }
        }
    }
}
