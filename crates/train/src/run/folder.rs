//! The run folder and its lock.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use ashloom_store::Location;

use crate::outputs::run_folder::{self, CONFIG, CONFIG_HEADER, LOCK, LOG_PREFIX, LOGS, METRICS};
use crate::{Error, Result, RunConfig};

/// A run folder that this job alone writes to.
pub(crate) struct RunFolder {
    root: PathBuf,
    /// The system releases the lock when the process ends, however it ends.
    lock: Option<File>,
}

impl RunFolder {
    /// Creates the folder if need be, and locks it.
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let refuse = |problem: String| {
            Error::Input(format!(
                "cannot use {} as the run folder: {problem}",
                root.display()
            ))
        };
        let unwritable = |error| refuse(format!("{error}; choose another --out"));
        fs::create_dir_all(root.join(LOGS)).map_err(unwritable)?;
        // Once more, to make its name as durable as the checkpoints in it.
        Location::from(root).create_folder()?;
        let lock = File::options()
            .create(true)
            .append(true)
            .open(root.join(LOCK));
        let lock = lock.map_err(unwritable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(refuse(
                "another run is using it; stop that run, or choose another --out".into(),
            )),
            // Some cluster file systems have no locks, and must still be usable.
            Err(TryLockError::Error(_)) | Ok(()) => Ok(Self {
                root: root.to_owned(),
                lock: Some(lock),
            }),
        }
    }

    /// The folder that another process of this job has opened, for this one's log.
    pub(crate) fn join(root: &Path) -> Result<Self> {
        fs::create_dir_all(root.join(LOGS)).map_err(Error::io("create", root))?;
        Ok(Self {
            root: root.to_owned(),
            lock: None,
        })
    }

    pub(crate) fn location(&self) -> Location {
        self.root.clone().into()
    }

    pub(crate) fn metrics(&self) -> PathBuf {
        self.root.join(METRICS)
    }

    pub(crate) fn log(&self, rank: usize) -> PathBuf {
        self.root.join(LOGS).join(format!("{LOG_PREFIX}{rank}"))
    }

    /// Renames the metrics of an earlier start that left no checkpoint, and returns their new path.
    pub(crate) fn set_metrics_aside(&self) -> Result<Option<PathBuf>> {
        let metrics = self.metrics();
        if !metrics.metadata().is_ok_and(|file| file.len() > 0) {
            return Ok(None);
        }
        let mut number = 1;
        let free_path = loop {
            let path = self.root.join(format!("metrics.{number}.jsonl"));
            if path.symlink_metadata().is_err() {
                break path;
            }
            number += 1;
        };
        Location::from(metrics).rename(&free_path.clone().into())?;
        Ok(Some(free_path))
    }

    /// Records the configuration, unless the user has put a `config.toml` of their own in its place.
    pub(crate) fn write_config(&self, config: &RunConfig) -> Result<()> {
        if self.root.join(CONFIG).exists() && !run_folder::has_own_config(&self.location()) {
            return Ok(());
        }
        let text = format!(
            "{CONFIG_HEADER} `ashloom train` takes this file, and resumes.\n\n{}",
            config.to_toml()?
        );
        Ok(self.location().join(CONFIG).replace(text.as_bytes())?)
    }
}

impl Drop for RunFolder {
    /// Closing would not be enough while a process that another thread is starting holds a copy of the descriptor.
    fn drop(&mut self) {
        if let Some(lock) = &self.lock {
            let _ = lock.unlock();
        }
    }
}
