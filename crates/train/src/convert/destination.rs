//! A folder that gets a whole model or nothing, and never loses or mixes with files unasked.
//!
//! A folder counts as a model once it has a *marker*: a manifest or a `config.json`. An old marker
//! is removed first and a new marker arrives last, so a conversion that is killed never leaves
//! something that looks like a model and is not.

use std::fs::{File, TryLockError};

use ashloom_store::{Budget, Location};

use crate::outputs::Guard;
use crate::outputs::model_folder::{JOURNAL, NewModel, STAGING_FOLDER, is_marker};
use crate::{Error, Result};

/// Where a conversion writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Destination {
    /// The folder, which must be empty or absent.
    pub folder: Location,
    /// Allows a folder that is not empty. A checkpoint or export that Ashloom wrote there is then
    /// replaced, and all other files are left alone.
    pub overwrite: bool,
}

impl<L: Into<Location>> From<L> for Destination {
    fn from(folder: L) -> Self {
        Self {
            folder: folder.into(),
            overwrite: false,
        }
    }
}

impl Destination {
    /// Runs `write` on a staging folder, and then moves its files into place. They may replace none of the `inputs`.
    pub(super) fn fill(
        &self,
        inputs: Vec<Location>,
        new: &NewModel,
        budget: Budget,
        write: impl FnOnce(&Location) -> Result<()>,
    ) -> Result<()> {
        let folder = &self.folder;
        budget.check_for(folder)?;
        let guard = Guard::new(inputs);
        let check = || guard.check_model_folder(folder, new, self.overwrite);
        let old_files = check()?;

        // An object store cannot rename, so there the files are written in place.
        if folder.is_in_object_store() {
            return self.replace(&old_files, &new.known_names(), || write(folder));
        }

        folder.create_folder()?;
        let _lock = self.lock()?;
        // Another conversion may have finished just before this one got the lock.
        check()?;

        let staging = folder.join(STAGING_FOLDER);
        staging.remove()?;
        // Writing takes long, so the folder is checked once more before anything in it changes.
        let result = write(&staging).and_then(|()| self.move_in(&staging, &check()?));

        // The staging folder goes even after a failure, whose error is the one to report.
        let cleanup = staging.remove();
        result?;
        Ok(cleanup?)
    }

    /// Locks the folder against other conversions, where its file system has locks.
    fn lock(&self) -> Result<Option<FolderLock>> {
        let folder = &self.folder;
        if !folder.is_on_disk() {
            return Ok(None);
        }
        let Ok(file) = File::open(folder.path()) else {
            return Ok(None);
        };
        match file.try_lock() {
            Ok(()) => Ok(Some(FolderLock(file))),
            Err(TryLockError::Error(_)) => Ok(None),
            Err(TryLockError::WouldBlock) => Err(Error::Input(format!(
                "another command is writing a model into {folder}; wait for it, or name another \
                 folder with --to"
            ))),
        }
    }

    /// Replaces `old_files` with the files in `staging`, markers last.
    fn move_in(&self, staging: &Location, old_files: &[String]) -> Result<()> {
        let mut new_files = staging.list()?;
        new_files.sort_by_key(|name| is_marker(name));

        self.replace(old_files, &new_files, || {
            for name in &new_files {
                staging.join(name).rename(&self.folder.join(name))?;
            }
            Ok(())
        })
    }

    /// Removes `old_files` and calls `add_new_files`, with a journal of both for as long as it takes.
    fn replace(
        &self,
        old_files: &[String],
        new_files: &[String],
        add_new_files: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let journal = self.folder.join(JOURNAL);
        let names = serde_json::json!([old_files, new_files].concat());
        journal.replace(names.to_string().as_bytes())?;

        for name in old_files {
            self.folder.join(name).remove()?;
        }
        add_new_files()?;
        Ok(journal.remove()?)
    }
}

struct FolderLock(File);

impl Drop for FolderLock {
    /// Closing is not enough while a child that is being started has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
