//! Lets a run go on after its folder was moved or copied.
//!
//! A run's `config.toml` has absolute paths, so that it works from any directory. After a move they
//! still lead to the old place.

use std::path::{Path, PathBuf};

use ashloom_store::{Budget, Checkpoint};

use super::lookup::newest_of;
use super::state::RunState;
use crate::RunConfig;
use crate::outputs::real_path;
use crate::outputs::run_folder::{self, CONFIG};

/// If `file` is the `config.toml` of a run that was elsewhere when it wrote the file, points `config`
/// at the folder that the file is in now, and returns a note that says so.
pub fn follow_moved_run(config: &mut RunConfig, file: &Path) -> Option<String> {
    let file = real_path(file);
    let folder = file.parent()?;
    let is_own_config = file.ends_with(CONFIG) && run_folder::has_own_config(&folder.into());
    let old_folder = config.run.out.clone()?;
    if !is_own_config || !run_folder::is_run(&folder.into()) || real_path(&old_folder) == folder {
        return None;
    }

    // If the run last saved in this very folder, it has not moved, and `out` was edited.
    if last_saved_in(folder).is_some_and(|saved_in| real_path(&saved_in) == folder) {
        return None;
    }

    // Data that was kept in the run folder has moved with it.
    let follow = |path: &mut PathBuf| {
        if let Ok(within) = path.strip_prefix(&old_folder)
            && let moved = folder.join(within)
            && (moved.exists() || moved.with_added_extension("idx").exists())
        {
            *path = moved;
        }
    };
    for path in config.data_paths_mut() {
        follow(path);
    }
    if let Some(cache) = &mut config.data.cache {
        follow(cache);
    }
    if let Some(tokenizer) = &mut config.data.tokenizer {
        let mut path = PathBuf::from(&*tokenizer);
        follow(&mut path);
        *tokenizer = path.to_string_lossy().into_owned();
    }

    config.run.out = Some(folder.to_owned());
    Some(format!(
        "the run was in {}, and goes on in {}, where its {CONFIG} is now",
        old_folder.display(),
        folder.display()
    ))
}

/// The run folder that the newest checkpoint of the run in `folder` records.
fn last_saved_in(folder: &Path) -> Option<PathBuf> {
    let newest = newest_of(&folder.into()).ok()??;
    let checkpoint = Checkpoint::open(newest, Budget::default()).ok()?;
    RunState::of(&checkpoint).ok()??.config.run.out
}
