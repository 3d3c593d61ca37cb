//! How much of some input files has been read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::files::{DataFile, total_bytes};
use crate::run::ByteProgress;
use crate::text::TextReader;
use crate::{Error, Result};

/// Counts bytes as they are on disk, before decompression.
#[derive(Clone, Default)]
pub(super) struct Meter(Arc<AtomicU64>);

struct Metered(File, Meter);

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&read| self.1.add(read as u64))
    }
}

impl Meter {
    pub(super) fn add(&self, bytes: u64) {
        self.0.fetch_add(bytes, Relaxed);
    }

    pub(super) fn open_text(&self, path: &Path) -> Result<TextReader> {
        TextReader::of_corpus(
            Metered(
                File::open(path).map_err(Error::unreadable(path))?,
                self.clone(),
            ),
            path,
        )
    }

    /// Something to call now and then, which shows how far `files` are read.
    pub(super) fn display(&self, files: &[DataFile], is_shown: bool) -> impl FnMut() + use<> {
        let (meter, mut progress) = (
            self.clone(),
            ByteProgress::new("tokenized", if is_shown { total_bytes(files) } else { 0 }),
        );
        move || progress.set(meter.0.load(Relaxed))
    }
}
