//! TensorBoard's event files: records with checksums, each a protocol buffer. Only four small messages are needed, so
//! they are encoded here.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Error, Result};

/// Fields of `Event`.
const WALL_TIME: u8 = 1;
const STEP: u8 = 2;
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const SESSION_LOG: u8 = 7;
/// A `SessionLog` whose status is `START`.
const SESSION_START: [u8; 2] = [1 << 3, 1];

pub(super) struct EventFile {
    file: File,
    path: PathBuf,
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    [bytes, vec![number as u8]].concat()
}

/// A field of text, or of another message.
fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2][..], &varint(bytes.len() as u64), bytes].concat()
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
        .to_le_bytes()
}

impl EventFile {
    /// A new file in `folder`. It tells TensorBoard to forget what earlier ones hold after `step`.
    pub(super) fn continue_after(folder: &Path, step: u64) -> Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // TensorBoard reads files in the order of their names.
        let path = folder.join(format!(
            "events.out.tfevents.{:010}.{:09}",
            now.as_secs(),
            now.subsec_nanos()
        ));
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::create(&path))
            .map_err(Error::io("create", &path))?;
        let mut events = Self { file, path };
        events.write(0, &nested(FILE_VERSION, b"brain.Event:2"))?;
        events
            .write(step + 1, &nested(SESSION_LOG, &SESSION_START))
            .map(|()| events)
    }

    pub(super) fn append<'a>(
        &mut self,
        step: u64,
        scalars: impl Iterator<Item = (&'a str, f64)>,
    ) -> Result<()> {
        // A `Summary` lists `Value`s, each with a tag and a float.
        let value = |(tag, value): (&str, f64)| {
            nested(
                1,
                &[
                    &nested(1, tag.as_bytes())[..],
                    &[2 << 3 | 5],
                    &(value as f32).to_le_bytes(),
                ]
                .concat(),
            )
        };
        self.write(
            step,
            &nested(SUMMARY, &scalars.flat_map(value).collect::<Vec<_>>()),
        )
    }

    fn write(&mut self, step: u64, content: &[u8]) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs_f64();
        let event = [
            &[WALL_TIME << 3 | 1][..],
            &now.to_le_bytes(),
            &[STEP << 3],
            &varint(step),
            content,
        ]
        .concat();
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
