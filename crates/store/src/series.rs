//! The numbered checkpoints of one run.
//!
//! On a file system a checkpoint is written under a provisional name and renamed, and the caller's
//! lock keeps other writers out.
//!
//! An object store has neither renaming nor locks. There a folder counts as a checkpoint from the
//! moment it has a manifest. The newest attempt at the run writes its own tag into `.owner`, and an
//! earlier attempt that finds another tag there stops before it commits or deletes anything.
//!
//! Retention removes only a folder that holds a sound manifest, the files that it lists, and nothing
//! else. It also leaves a checkpoint that a reader has a [`Lease`] on.

use std::collections::BTreeSet;
use std::path::Path;

use crate::lease::Lease;
use crate::location::{is_tagged_name, unique_tag};
use crate::storage::Kind;
use crate::{Error, Location, MANIFEST, Manifest, Result};

/// Ends the name of a checkpoint's folder while it is being written or removed.
const UNFINISHED: &str = ".partial";
/// The file that holds the tag of the attempt that may write.
const OWNER: &str = ".owner";

/// Which checkpoints stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retention {
    /// How many of the newest.
    pub newest: usize,
    /// Also those at multiples of this step, unless it is 0.
    pub every: u64,
    /// Also the checkpoint of this step.
    pub spared: Option<u64>,
    /// Also that of the run's best step.
    pub best: Option<u64>,
}

impl Retention {
    /// Keeps the `newest`, at least one, and those at multiples of `every`.
    pub fn new(newest: usize, every: u64) -> Self {
        Self {
            newest,
            every,
            spared: None,
            best: None,
        }
    }
}

/// A folder of checkpoints named `step-00000100`, as one attempt at a run uses it.
#[derive(Clone, Debug)]
pub struct Series {
    root: Location,
    attempt: String,
}

impl Series {
    /// The series in `root`, which need not exist.
    pub fn new(root: Location) -> Self {
        Self {
            root,
            attempt: unique_tag(),
        }
    }

    /// What tells this attempt from others.
    pub fn attempt(&self) -> &str {
        &self.attempt
    }

    /// The series as a further process of that `attempt` uses it.
    #[must_use]
    pub fn for_attempt(self, attempt: String) -> Self {
        Self { attempt, ..self }
    }

    /// The step in the name of a checkpoint's folder.
    pub fn step_of(checkpoint: &Path) -> Option<u64> {
        let digits = checkpoint.file_name()?.to_str()?.strip_prefix("step-")?;
        let step: u64 = digits.parse().ok()?;
        // Only the spelling that `Series::at` gives counts, so `step-5` is no checkpoint.
        (digits == format!("{step:08}")).then_some(step)
    }

    /// The folder.
    pub fn root(&self) -> &Location {
        &self.root
    }

    /// The steps of the finished checkpoints, ascending. Modification times, which a copy changes, play no part.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let mut steps = Vec::new();
        for name in self.root.list()? {
            let Some(step) = Self::step_of(name.as_ref()) else {
                continue;
            };
            if !self.root.is_in_object_store() || self.at(step).join(MANIFEST).is_file()? {
                steps.push(step);
            }
        }
        steps.sort_unstable();
        Ok(steps)
    }

    /// The finished checkpoint with the highest step.
    pub fn newest(&self) -> Result<Option<Location>> {
        Ok(self.steps()?.last().map(|&step| self.at(step)))
    }

    /// Where the finished checkpoint of `step` is, or will be.
    pub fn at(&self, step: u64) -> Location {
        self.root.join(format!("step-{step:08}"))
    }

    /// Where the files of `step` are to be written.
    pub fn staging(&self, step: u64) -> Location {
        if self.root.is_in_object_store() {
            self.at(step)
        } else {
            self.root.join(format!("step-{step:08}{UNFINISHED}"))
        }
    }

    /// Makes this attempt the series' only writer, and removes what earlier ones left unfinished.
    pub fn take_over(&self) -> Result<()> {
        self.root.create_folder()?;
        self.root.join(OWNER).replace(self.attempt.as_bytes())?;
        self.remove_unfinished()
    }

    /// Whether the last [`Series::take_over`] that this process can see was this attempt's.
    pub fn is_owned(&self) -> Result<bool> {
        let owner = self.root.join(OWNER);
        Ok(owner.is_file()? && owner.read(1024)? == self.attempt.as_bytes())
    }

    /// Removes the mark of [`Series::take_over`] where a lock does its job.
    pub fn settle(&self) -> Result<()> {
        if self.root.is_in_object_store() {
            Ok(())
        } else {
            self.root.join(OWNER).remove()
        }
    }

    /// Removes saves that were never committed, and removals that were cut short. No other writer may be at work.
    pub fn remove_unfinished(&self) -> Result<()> {
        let finished = self.steps()?;
        for name in self.root.list()? {
            let final_name = name.strip_suffix(UNFINISHED).unwrap_or(&name);
            let Some(step) = Self::step_of(final_name.as_ref()) else {
                continue;
            };
            if name.ends_with(UNFINISHED) || !finished.contains(&step) {
                remove_uncommitted(&self.root.join(name))?;
            }
        }
        Ok(())
    }

    /// Finishes the checkpoint whose files are in [`Series::staging`]. Only then are older ones removed.
    pub fn commit(&self, step: u64, manifest: Manifest, retention: Retention) -> Result<()> {
        self.check_owned()?;
        let staging = self.staging(step);
        match manifest.clone().commit(&staging) {
            // An earlier attempt got its manifest in just as this one took over and removed its files.
            Err(Error::Exists(_)) if staging.is_in_object_store() => {
                self.check_owned()?;
                staging.join(MANIFEST).remove()?;
                manifest.commit(&staging)?;
            }
            committed => committed?,
        }
        if !staging.is_in_object_store() {
            staging.rename(&self.at(step))?;
        }
        self.apply_retention(step, retention)
    }

    /// Removes the checkpoints up to `committed_step` that `retention` does not keep.
    pub fn apply_retention(&self, committed_step: u64, retention: Retention) -> Result<()> {
        // A stray checkpoint of a later step is not counted, or it could push out a sound one.
        let mut steps = self.steps()?;
        steps.retain(|&step| step <= committed_step);

        let newest_first = steps.into_iter().rev();
        for step in newest_first.skip(retention.newest.max(1)) {
            let is_milestone = retention.every != 0 && step.is_multiple_of(retention.every);
            if is_milestone || retention.spared == Some(step) || retention.best == Some(step) {
                continue;
            }
            if let Some(_lease) = Lease::for_removing(&self.at(step))
                && holds_only_a_checkpoint(&self.at(step))?
            {
                self.check_owned()?;
                self.remove(step)?;
            }
        }
        Ok(())
    }

    /// Moves a checkpoint into the folder `shelf`, where neither retention nor resuming looks.
    pub fn set_aside(&self, step: u64, shelf: &str) -> Result<Location> {
        let shelf = self.root.join(shelf);
        shelf.create_folder()?;

        let taken = shelf.list()?;
        let mut name = format!("step-{step:08}");
        let mut copy = 1;
        while taken.contains(&name) {
            copy += 1;
            name = format!("step-{step:08}.{copy}");
        }

        let from = self.at(step);
        let to = shelf.join(name);
        let Kind::ObjectStore(store) = self.root.storage().kind() else {
            from.rename(&to)?;
            return Ok(to);
        };
        // The manifest goes last, so that the copy is not a checkpoint until it is whole.
        let mut names = from.list()?;
        names.sort_by_key(|name| name == MANIFEST);
        for name in names {
            let file = from.join(&name);
            store
                .copy(file.path(), to.join(&name).path())
                .map_err(file.failed("copy"))?;
        }
        self.remove(step)?;
        Ok(to)
    }

    /// The folder first stops being a checkpoint, atomically, so that a kill cannot leave half of a
    /// checkpoint behind.
    fn remove(&self, step: u64) -> Result<()> {
        if self.root.is_in_object_store() {
            self.at(step).join(MANIFEST).remove()?;
        } else {
            self.at(step).rename(&self.staging(step))?;
        }
        self.staging(step).remove()
    }

    fn check_owned(&self) -> Result<()> {
        if self.root.is_in_object_store() && !self.is_owned()? {
            Err(Error::TakenOver(self.root.describe()))
        } else {
            Ok(())
        }
    }
}

/// A folder in a file system is known by its provisional name. A folder in an object store has no
/// such name, so there each file must be known by its own.
fn remove_uncommitted(folder: &Location) -> Result<()> {
    if !folder.is_in_object_store() {
        return folder.remove();
    }
    for name in folder.list()? {
        if is_tagged_name(&name) {
            folder.join(name).remove()?;
        }
    }
    Ok(())
}

fn holds_only_a_checkpoint(folder: &Location) -> Result<bool> {
    let own_names: BTreeSet<String> = match Manifest::read(folder) {
        Ok(manifest) => manifest.file_names().into_iter().collect(),
        Err(Error::Damaged { .. } | Error::Unsupported { .. }) => return Ok(false),
        Err(error) => return Err(error),
    };
    // In an object store, an attempt that was taken over may have left files of its own.
    let is_left_over = |name: &str| folder.is_in_object_store() && is_tagged_name(name);
    let names = folder.list()?;
    Ok(names
        .iter()
        .all(|name| own_names.contains(name) || is_left_over(name)))
}

#[test]
fn retention_leaves_what_is_being_read_and_what_it_did_not_write() {
    let root = tempfile::tempdir().unwrap();
    let series = Series::new(root.path().into());
    let save = |step, keep| {
        series.staging(step).create_folder().unwrap();
        let retention = Retention::new(keep, 0);
        series.commit(step, Manifest::default(), retention).unwrap();
    };
    for step in 2..=4 {
        save(step, 9);
    }
    series.at(1).create_folder().unwrap();
    std::fs::write(series.at(1).join("another-trainers.pt").path(), "").unwrap();
    std::fs::write(series.at(2).join("notes.txt").path(), "mine").unwrap();

    let lease = Lease::for_reading(&series.at(3));
    save(5, 1);
    assert_eq!(series.steps().unwrap(), [1, 2, 3, 5]);
    drop(lease);
    save(6, 1);
    assert_eq!(series.steps().unwrap(), [1, 2, 6]);
}

#[test]
fn retention_goes_by_step_and_spares_milestones_and_shelves() {
    let root = tempfile::tempdir().unwrap();
    let series = Series::new(root.path().into());
    for step in [9, 10, 50, 99, 100, 101] {
        series.staging(step).create_folder().unwrap();
        series
            .commit(step, Manifest::default(), Retention::new(2, 50))
            .unwrap();
        // Each checkpoint looks older than those before it.
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1000 - step);
        std::fs::File::open(series.at(step).path())
            .unwrap()
            .set_modified(time)
            .unwrap();
        if step == 10 {
            assert!(
                series
                    .set_aside(10, "damaged")
                    .unwrap()
                    .path()
                    .ends_with("damaged/step-00000010")
            );
        }
    }
    assert_eq!(series.steps().unwrap(), [50, 100, 101]);
    assert!(
        root.path()
            .join("damaged/step-00000010")
            .join(MANIFEST)
            .exists()
    );
}
