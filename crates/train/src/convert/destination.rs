//! A folder that gets a whole model or nothing, and never loses or mixes with files unasked.
//!
//! A folder counts as a model once it has a *marker*: a manifest or a `config.json`. An old marker
//! is removed first and a new marker arrives last, so a conversion that is killed never leaves
//! something that looks like a model and is not.

use std::path::PathBuf;

use ashloom_parallel::Weights;
use ashloom_store::{Budget, Location, MANIFEST};

use crate::model_files::{CONFIG_FILE, is_companion};
use crate::{Error, ModelSource, Result};

/// Where new files are written first. The folder lies within the destination, so that renaming
/// never crosses file systems.
const STAGING_FOLDER: &str = ".ashloom-partial";

/// Where a conversion writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Destination {
    /// The folder, which must be empty or absent.
    pub folder: Location,
    /// Allows a folder that is not empty. A model's files in it are then replaced, and all other
    /// files are left alone.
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
    /// Runs `write` on a staging folder, and then moves its files into place.
    pub(super) fn fill(
        &self,
        source: &ModelSource,
        budget: Budget,
        write: impl FnOnce(&Location) -> Result<()>,
    ) -> Result<()> {
        let folder = &self.folder;
        budget.check_for(folder)?;
        if holds_weights_of(folder, source) || folder.is_file()? {
            return Err(Error::Input(format!(
                "{folder} is the model itself, or a file; name another folder with --to"
            )));
        }
        let old_files = self.files_to_replace()?;

        // An object store cannot rename, so there the files are written in place.
        if folder.is_in_object_store() {
            self.remove(&old_files)?;
            return write(folder);
        }

        let staging = folder.join(STAGING_FOLDER);
        staging.remove()?;
        let result = write(&staging).and_then(|()| self.move_in(&staging, &old_files));

        // The staging folder goes even after a failure, whose error is the one to report.
        let cleanup = staging.remove();
        result?;
        Ok(cleanup?)
    }

    /// The files of an old model in the folder, markers first. Without `overwrite`, any file in the
    /// folder is an error.
    fn files_to_replace(&self) -> Result<Vec<String>> {
        let folder = &self.folder;
        let mut names = folder.list()?;
        names.retain(|name| name != STAGING_FOLDER);

        if !self.overwrite
            && let Some(name) = names.iter().min()
        {
            return Err(Error::Input(format!(
                "{folder} is not empty (it has {name}); name another folder, or add --overwrite"
            )));
        }

        names.retain(|name| is_model_file(name));
        names.sort_by_key(|name| !is_marker(name));
        Ok(names)
    }

    fn remove(&self, names: &[String]) -> Result<()> {
        for name in names {
            self.folder.join(name).remove()?;
        }
        Ok(())
    }

    /// Replaces `old_files` with the files in `staging`, markers last.
    fn move_in(&self, staging: &Location, old_files: &[String]) -> Result<()> {
        self.remove(old_files)?;

        let mut new_files = staging.list()?;
        new_files.sort_by_key(|name| is_marker(name));
        for name in &new_files {
            staging.join(name).rename(&self.folder.join(name))?;
        }
        Ok(())
    }
}

fn is_marker(name: &str) -> bool {
    name == MANIFEST || name == CONFIG_FILE
}

fn is_model_file(name: &str) -> bool {
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    is_weights || is_marker(name) || is_companion(name)
}

/// Whether `folder` is where the weights of `source` are read from, under any path.
fn holds_weights_of(folder: &Location, source: &ModelSource) -> bool {
    match source.weights() {
        Weights::Published(own) | Weights::Checkpoint(own) => canonical(own) == canonical(folder),
        _ => false,
    }
}

fn canonical(location: &Location) -> PathBuf {
    let path = location.describe();
    path.canonicalize().unwrap_or(path)
}
