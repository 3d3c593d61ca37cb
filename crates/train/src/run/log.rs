//! A rank's log file.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use crate::{Error, Result};

/// How the lines start by which a report knows where a run was resumed, and what was changed there.
pub(crate) const RESUMING_FROM: &str = "resuming from ";
pub(crate) const ACCEPTED_CHANGE: &str = "accepted a change: ";

/// One rank's log. Each line starts with the time, in seconds since 1970.
pub(crate) struct Log(File);

impl Log {
    pub(crate) fn append_to(path: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path);
        Ok(Self(file.map_err(Error::io("open", path))?))
    }

    /// A line that cannot be written is not worth ending a run for.
    pub(crate) fn line(&self, text: &str) {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs_f64();
        let _ = (&self.0).write_all(format!("{now:.3} {text}\n").as_bytes());
    }
}
