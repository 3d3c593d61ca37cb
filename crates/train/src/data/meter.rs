//! Counts how much of the input files has been read, for the progress bar.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::files::{DataFile, total_bytes};
use crate::progress::ByteProgress;
use crate::text::TextReader;
use crate::{Error, Result};

/// Tokenizing that takes less than this is finished even after a request to stop.
const UNINTERRUPTED: Duration = Duration::from_secs(1);

/// Who follows the work of tokenizing.
#[derive(Clone, Default)]
pub(crate) struct Watch {
    /// Whether progress goes to standard error.
    pub is_shown: bool,
    /// Ends the work with [`Error::Interrupted`] when it is set.
    pub stop_flag: Arc<AtomicBool>,
}

impl Watch {
    pub(crate) fn shown(is_shown: bool) -> Self {
        Self {
            is_shown,
            ..Self::default()
        }
    }
}

/// A count of bytes as they are on disk, before decompression. Clones share the count.
#[derive(Clone, Default)]
pub(super) struct Meter {
    bytes_read: Arc<AtomicU64>,
}

impl Meter {
    pub(super) fn add(&self, bytes: u64) {
        self.bytes_read.fetch_add(bytes, Relaxed);
    }

    /// Opens a text file whose reads this meter counts.
    pub(super) fn open_text(&self, path: &Path) -> Result<TextReader> {
        let file = MeteredFile {
            file: File::open(path).map_err(Error::unreadable(path))?,
            meter: self.clone(),
        };
        TextReader::decompressing(file, path)
    }

    /// A function to call now and then, which shows how much of `files` has been read, and
    /// fails if the work is to stop.
    pub(super) fn progress_updater(
        &self,
        files: &[DataFile],
        watch: &Watch,
    ) -> impl FnMut() -> Result<()> + use<> {
        // A bar with a total of zero is never drawn.
        let total = if watch.is_shown {
            total_bytes(files)
        } else {
            0
        };
        let mut progress = ByteProgress::new("tokenized", total);
        let bytes_read = self.bytes_read.clone();
        let stop_flag = watch.stop_flag.clone();
        let started = Instant::now();
        move || {
            if stop_flag.load(Relaxed) && started.elapsed() > UNINTERRUPTED {
                return Err(Error::Interrupted);
            }
            progress.set(bytes_read.load(Relaxed));
            Ok(())
        }
    }
}

struct MeteredFile {
    file: File,
    meter: Meter,
}

impl Read for MeteredFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(buffer)?;
        self.meter.add(len as u64);
        Ok(len)
    }
}
