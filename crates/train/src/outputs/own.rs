//! Finds Ashloom's own outputs in a folder of data, so that a model is never trained on them.

use std::path::{Path, PathBuf};

use ashloom_store::Location;

use super::{model_folder, run_folder};

/// The files directly in `folder` that a conversion wrote.
pub(crate) fn model_files_in(folder: &Path) -> Vec<PathBuf> {
    let names = model_folder::own_files(&folder.into()).unwrap_or_default();
    names.into_iter().map(|name| folder.join(name)).collect()
}

/// The files and folders directly in `folder` that a run wrote.
pub(crate) fn run_files_in(folder: &Path) -> Vec<PathBuf> {
    let location = Location::from(folder);
    // A run that failed before its first step has only its lock and its logs.
    let has_begun =
        folder.join(run_folder::LOCK).is_file() && folder.join(run_folder::LOGS).is_dir();
    if !has_begun && !run_folder::is_run(&location) {
        return Vec::new();
    }
    let present = location
        .list()
        .unwrap_or_default()
        .into_iter()
        .map(|name| folder.join(name));
    present
        .filter(|path| run_folder::is_own_path(path, folder))
        .collect()
}
