//! The run folder's lock and its checkpoints.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ashloom_store::{sync_folder, write_atomically};

use crate::config::CheckpointSection;
use crate::{Error, Result, RunConfig};

const CHECKPOINTS: &str = "checkpoints";
const CONFIG: &str = "config.toml";
const METRICS: &str = "metrics.jsonl";
/// Marks a checkpoint's folder while it is being written or removed.
const UNFINISHED: &str = "partial";

/// The step in the name of a finished checkpoint's folder.
pub(crate) fn step_of(checkpoint: &Path) -> Option<u64> {
    let digits = checkpoint.file_name()?.to_str()?.strip_prefix("step-")?;
    digits.parse().ok().filter(|step| digits == format!("{step:08}"))
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(Vec::new()),
        listed => listed
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(Error::io("list", folder)),
    }
}

/// A run's checkpoints, oldest first by their steps; modification times mean nothing after a copy.
pub(crate) fn checkpoints_in(run: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let mut found: Vec<_> =
        entries(&run.join(CHECKPOINTS))?.into_iter().filter_map(|path| Some((step_of(&path)?, path))).collect();
    found.sort();
    Ok(found)
}

/// A run folder that this process alone writes to.
pub(crate) struct RunFolder {
    root: PathBuf,
    /// The system releases the lock when the process ends, however it ends.
    _lock: File,
}

impl RunFolder {
    /// Creates the folder if need be, locks it, and clears away unfinished saves.
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let refuse =
            |problem: String| Error::Input(format!("cannot use {} as the run folder: {problem}", root.display()));
        if let Some(name) =
            [CONFIG, METRICS].iter().find(|name| root.join(name).exists() && !root.join("logs").is_dir())
        {
            return Err(refuse(format!(
                "it is not one, and its {name} would be replaced; move that file, or choose another --out"
            )));
        }
        let unwritable = |error| refuse(format!("{error}; choose another --out"));
        [CHECKPOINTS, "logs"].iter().try_for_each(|name| fs::create_dir_all(root.join(name))).map_err(unwritable)?;
        let lock = File::create(root.join(".lock")).map_err(unwritable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(refuse("another run is using it; stop that run, or choose another --out".into()));
            }
            // Some cluster file systems have no locks, and must still be usable.
            Err(TryLockError::Error(_)) | Ok(()) => {}
        }
        for path in entries(&root.join(CHECKPOINTS))? {
            if path.extension().is_some_and(|extension| extension == UNFINISHED)
                && step_of(&path.with_extension("")).is_some()
            {
                fs::remove_dir_all(&path).map_err(Error::io("remove", &path))?;
            }
        }
        Ok(Self { root: root.to_owned(), _lock: lock })
    }

    pub(crate) fn checkpoints(&self) -> Result<Vec<(u64, PathBuf)>> {
        checkpoints_in(&self.root)
    }

    pub(crate) fn checkpoint(&self, step: u64) -> PathBuf {
        self.root.join(CHECKPOINTS).join(format!("step-{step:08}"))
    }

    pub(crate) fn unfinished_checkpoint(&self, step: u64) -> PathBuf {
        self.checkpoint(step).with_extension(UNFINISHED)
    }

    pub(crate) fn metrics(&self) -> PathBuf {
        self.root.join(METRICS)
    }

    pub(crate) fn log(&self, rank: usize) -> PathBuf {
        self.root.join(format!("logs/workerlog.{rank}"))
    }

    pub(crate) fn write_config(&self, config: &RunConfig) -> Result<()> {
        let text = format!(
            "# The resolved configuration. `ashloom train` takes this file, and resumes.\n\n{}",
            config.to_toml()?
        );
        Ok(write_atomically(&self.root.join(CONFIG), text.as_bytes())?)
    }

    /// Gives the written checkpoint of `step` its final name. Only then are older ones removed.
    pub(crate) fn publish(&self, step: u64, retention: &CheckpointSection) -> Result<()> {
        self.rename(&self.unfinished_checkpoint(step), &self.checkpoint(step))?;
        for (step, path) in self.checkpoints()?.into_iter().rev().skip(retention.keep) {
            if retention.keep_every == 0 || !step.is_multiple_of(retention.keep_every) {
                // Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
                let doomed = self.unfinished_checkpoint(step);
                self.rename(&path, &doomed)?;
                fs::remove_dir_all(&doomed).map_err(Error::io("remove", &doomed))?;
            }
        }
        Ok(())
    }

    /// Moves a checkpoint into `checkpoints/<shelf>/`, where retention and resuming do not look.
    pub(crate) fn set_aside(&self, step: u64, shelf: &str) -> Result<PathBuf> {
        let shelf = self.root.join(CHECKPOINTS).join(shelf);
        fs::create_dir_all(&shelf).map_err(Error::io("create", &shelf))?;
        let (mut place, mut copy) = (shelf.join(format!("step-{step:08}")), 1);
        while place.exists() {
            copy += 1;
            place.set_extension(copy.to_string());
        }
        self.rename(&self.checkpoint(step), &place).map(|()| place)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to).map_err(Error::io("rename", from))?;
        Ok(sync_folder(&self.root.join(CHECKPOINTS))?)
    }
}

#[test]
fn retention_goes_by_step_and_spares_milestones_and_shelves() {
    let root = tempfile::tempdir().unwrap();
    let folder = RunFolder::open(root.path()).unwrap();
    let retention = CheckpointSection { keep: 2, keep_every: 50, ..Default::default() };
    for step in [9, 10, 50, 99, 100, 101] {
        fs::create_dir(folder.unfinished_checkpoint(step)).unwrap();
        folder.publish(step, &retention).unwrap();
        if step == 10 {
            assert!(folder.set_aside(10, "damaged").unwrap().ends_with("damaged/step-00000010"));
        }
    }
    assert_eq!(folder.checkpoints().unwrap().iter().map(|(step, _)| *step).collect::<Vec<_>>(), [50, 100, 101]);
    assert!(root.path().join("checkpoints/damaged/step-00000010").exists());
    assert!(RunFolder::open(root.path()).err().unwrap().to_string().contains("another run is using it"));
}
