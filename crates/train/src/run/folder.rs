//! The run folder, its lock, and where its checkpoints are.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use ashloom_store::{Location, MANIFEST, Series};

use crate::{Error, Result, RunConfig, text};

const CHECKPOINTS: &str = "checkpoints";
const CONFIG: &str = "config.toml";
const METRICS: &str = "metrics.jsonl";
const LOGS: &str = "logs";

/// The checkpoints of a run whose folder, or `checkpoint.url`, is `run`.
pub(crate) fn series_in(run: &Location) -> Series {
    Series::new(run.join(CHECKPOINTS))
}

/// The newest checkpoint of the run in the folder `run`, wherever its configuration says that they are kept.
pub(crate) fn newest_of(run: &Location) -> Result<Option<Location>> {
    let storage = match checkpoint_url_of(run) {
        Some(url) => Location::parse(&url)?,
        None => run.clone(),
    };
    Ok(series_in(&storage).newest()?)
}

/// The `checkpoint.url` in the run's configuration, if there is one that can be read.
fn checkpoint_url_of(run: &Location) -> Option<String> {
    let bytes = run.join(CONFIG).read(text::LARGEST_SETTINGS).ok()?;
    let config: toml::Table = text::decode(bytes, CONFIG).ok()?.parse().ok()?;
    let url = config.get("checkpoint")?.get("url")?.as_str()?;
    Some(url.to_owned())
}

/// The checkpoint at `place`, or the newest of the run there.
pub(crate) fn checkpoint_at(place: &Location) -> Result<Option<Location>> {
    // Without its manifest it is a damaged checkpoint, which the error of opening it should say.
    let is_named_as_one = Series::step_of(place.path()).is_some()
        && !place.list()?.is_empty()
        && !place.join("config.json").is_file()?;
    if is_named_as_one || place.join(MANIFEST).is_file()? {
        Ok(Some(place.clone()))
    } else {
        newest_of(place)
    }
}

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
        if let Some(name) = [CONFIG, METRICS]
            .iter()
            .find(|name| root.join(name).exists() && !root.join(LOGS).is_dir())
        {
            return Err(refuse(format!(
                "it is not one, and its {name} would be replaced; move that file, or choose another --out"
            )));
        }
        let unwritable = |error| refuse(format!("{error}; choose another --out"));
        fs::create_dir_all(root.join(LOGS)).map_err(unwritable)?;
        // Once more, to make its name as durable as the checkpoints in it.
        Location::from(root).create_folder()?;
        let lock = File::create(root.join(".lock")).map_err(unwritable)?;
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
        self.root.join(LOGS).join(format!("workerlog.{rank}"))
    }

    pub(crate) fn write_config(&self, config: &RunConfig) -> Result<()> {
        let text = format!(
            "# The resolved configuration. `ashloom train` takes this file, and resumes.\n\n{}",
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
