//! TensorBoard's event files: records with checksums, each a protocol buffer. Only four small messages
//! are needed, so they are encoded here.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::error::{Error, Result};

// The numbers of the fields in TensorBoard's `event.proto` and `summary.proto`.
const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const EVENT_SESSION_LOG: u8 = 7;
const SESSION_LOG_STATUS: u8 = 1;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE_VALUE: u8 = 2;

const STATUS_START: u64 = 1;
const FILE_PREFIX: &str = "events.out.tfevents.";

pub(super) struct EventFile {
    file: File,
    path: PathBuf,
}

impl EventFile {
    /// A new file in `folder`. What earlier files hold after `step` is cut off, because TensorBoard's
    /// default reader ignores the event that says to forget it.
    pub(super) fn continue_after(folder: &Path, step: u64) -> Result<Self> {
        // TensorBoard reads files in the order of their names.
        let now = now();
        let name = format!(
            "{FILE_PREFIX}{:010}.{:09}",
            now.as_secs(),
            now.subsec_nanos()
        );
        let path = folder.join(name);
        fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        for earlier in own_files(folder).map_err(Error::io("list", folder))? {
            cut_after(&earlier, step).map_err(Error::io("write", &earlier))?;
        }
        let file = File::create(&path).map_err(Error::io("create", &path))?;

        let mut events = Self { file, path };
        events.write(0, EVENT_FILE_VERSION, b"brain.Event:2")?;
        let session_start = Message::default().integer(SESSION_LOG_STATUS, STATUS_START);
        events.write(step + 1, EVENT_SESSION_LOG, &session_start.0)?;
        Ok(events)
    }

    pub(super) fn append(&mut self, step: u64, scalars: &[(&str, f64)]) -> Result<()> {
        let mut summary = Message::default();
        for &(tag, number) in scalars {
            let value = Message::default()
                .bytes(VALUE_TAG, tag.as_bytes())
                .float(VALUE_SIMPLE_VALUE, number as f32);
            summary = summary.bytes(SUMMARY_VALUE, &value.0);
        }
        self.write(step, EVENT_SUMMARY, &summary.0)
    }

    /// Writes an event whose `field` has the `content`.
    fn write(&mut self, step: u64, field: u8, content: &[u8]) -> Result<()> {
        let Message(event) = Message::default()
            .double(EVENT_WALL_TIME, now().as_secs_f64())
            .integer(EVENT_STEP, step)
            .bytes(field, content);

        let len = (event.len() as u64).to_le_bytes();
        let record = [
            &len[..],
            &masked_checksum(&len),
            &event,
            &masked_checksum(&event),
        ]
        .concat();
        self.file
            .write_all(&record)
            .map_err(Error::io("write", &self.path))
    }
}

/// Other programs put a host's name after the time, where a run puts nanoseconds.
fn own_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let time = name
            .to_str()
            .and_then(|name| name.strip_prefix(FILE_PREFIX)?.split_once('.'));
        if time.is_some_and(|(_, nanos)| nanos.len() == 9 && nanos.parse::<u32>().is_ok()) {
            paths.push(entry.path());
        }
    }
    Ok(paths)
}

/// Ends the file before its first event of a step after `last_step`.
fn cut_after(path: &Path, last_step: u64) -> io::Result<()> {
    // A record is a length, its checksum, the event and its checksum. An event starts with its time.
    const FRAME_BYTES: u64 = 8 + 4 + 4;
    const STEP_OFFSET: usize = 4 + 1 + 8 + 1;

    let file = File::options().read(true).write(true).open(path)?;
    let mut reader = BufReader::new(&file);
    let mut start = 0;
    let mut len = [0; 8];
    while reader.read_exact(&mut len).is_ok() {
        let record_bytes = u64::from_le_bytes(len).saturating_add(FRAME_BYTES);
        let mut rest = Vec::new();
        reader
            .by_ref()
            .take(record_bytes - 8)
            .read_to_end(&mut rest)?;
        if read_varint(rest.get(STEP_OFFSET..).unwrap_or_default()) > last_step {
            return file.set_len(start);
        }
        start = start.saturating_add(record_bytes);
    }
    Ok(())
}

/// The inverse of [`Message::varint`].
fn read_varint(bytes: &[u8]) -> u64 {
    let mut number = 0;
    for (shift, &byte) in (0..64).step_by(7).zip(bytes) {
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    number
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    let checksum = crc32c::crc32c(bytes);
    checksum
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
        .to_le_bytes()
}

/// A protocol buffer. Each field starts with its number and, in the last three bits, its wire type.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(mut self, field: u8, value: u64) -> Self {
        self.0.push(field << 3);
        self.varint(value);
        self
    }

    fn double(mut self, field: u8, value: f64) -> Self {
        self.0.push(field << 3 | 1);
        self.0.extend(value.to_le_bytes());
        self
    }

    /// Text, or another message.
    fn bytes(mut self, field: u8, bytes: &[u8]) -> Self {
        self.0.push(field << 3 | 2);
        self.varint(bytes.len() as u64);
        self.0.extend(bytes);
        self
    }

    fn float(mut self, field: u8, value: f32) -> Self {
        self.0.push(field << 3 | 5);
        self.0.extend(value.to_le_bytes());
        self
    }

    /// Seven bits to a byte, with the eighth set in all but the last.
    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }
}
