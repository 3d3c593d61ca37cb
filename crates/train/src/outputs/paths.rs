//! Tells whether two spellings of a path mean the same place.

use std::path::{self, Component, Path, PathBuf};

use ashloom_store::{Location, Series};

/// The folder of a run that holds its checkpoints.
pub(crate) const CHECKPOINTS: &str = "checkpoints";

/// The absolute path without links, `.` or `..`. Its last parts need not exist.
pub(crate) fn real_path(path: &Path) -> PathBuf {
    let absolute = path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let mut real = PathBuf::new();
    for component in absolute.components() {
        if component == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(component);
        if let Ok(resolved) = real.canonicalize() {
            real = resolved;
        }
    }
    real
}

/// [`real_path`] for a location on disk, and otherwise its URL.
pub(super) fn real_name(location: &Location) -> PathBuf {
    if location.is_on_disk() {
        real_path(location.path())
    } else {
        location.describe()
    }
}

/// Whether both paths lead to one file that exists, also through a hard link.
pub(super) fn is_same_file(a: &Path, b: &Path) -> bool {
    same_file::is_same_file(a, b).unwrap_or(false)
}

/// The folder of a run's checkpoint that `path` is, or lies in. It need not exist: retention would
/// own a folder of that name.
pub(super) fn enclosing_checkpoint(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| {
        // An unfinished or shelved checkpoint has an extension, and a shelf is one level deeper.
        let is_named_as_one = Series::step_of(&folder.with_extension("")).is_some();
        let mut parents = folder.ancestors().skip(1).take(2);
        is_named_as_one && parents.any(|parent| parent.ends_with(CHECKPOINTS))
    })
}
