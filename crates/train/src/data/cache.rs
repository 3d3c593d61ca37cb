//! Where text that a run is given is kept once it is tokenized.

use std::env;
use std::hash::Hash;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use super::files::{DataFile, total_bytes};
use super::partial;
use crate::{Error, Result};

/// Less than this is tokenized anew each time, which takes a moment and leaves nothing behind.
const WORTH_KEEPING: u64 = 1 << 20;
/// Raise this when the same files and settings come to give other tokens.
const RECIPE: u32 = 1;

/// The place for what is made from some files.
pub(super) struct Entry {
    pub prefix: PathBuf,
    /// Removed with the entry. Files that are mapped by then stay readable.
    scratch: Option<TempDir>,
}

fn default_folder() -> Option<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let usual = || {
        Some(
            variable("XDG_CACHE_HOME")
                .or_else(|| Some(env::home_dir()?.join(".cache")))?
                .join("ashloom"),
        )
    };
    variable("ASHLOOM_CACHE").or_else(usual)
}

impl Entry {
    /// `settings` are all else that the result depends on.
    pub(super) fn of(
        files: &[DataFile],
        settings: impl Hash,
        folder: Option<&Path>,
    ) -> Result<Self> {
        let remedy = "set data.cache or ASHLOOM_CACHE to a folder that you can write to";
        // A pipe has no identity to know it by later.
        if total_bytes(files) < WORTH_KEEPING || files.iter().any(|file| !file.path.is_file()) {
            let scratch = tempfile::tempdir().map_err(Error::io("write to", &env::temp_dir()))?;
            return Ok(Self {
                prefix: scratch.path().join("tokens"),
                scratch: Some(scratch),
            });
        }
        let mut key = Xxh3::new();
        (RECIPE, settings).hash(&mut key);
        for DataFile { path, .. } in files {
            let about = path.metadata().map_err(Error::unreadable(path))?;
            (path.canonicalize().ok(), about.len(), about.modified().ok()).hash(&mut key);
            // Unlike the modification time, a program cannot set this back.
            #[cfg(unix)]
            {
                use std::os::unix::fs::MetadataExt;
                (about.ctime(), about.ctime_nsec()).hash(&mut key);
            }
        }
        let folder = folder.map(Path::to_owned).or_else(default_folder);
        let folder = folder.ok_or_else(|| {
            Error::Input(format!("there is no home folder for a cache; {remedy}"))
        })?;
        let prefix = folder.join(format!("{:032x}", key.digest128()));
        partial::create_parent(&prefix, remedy).map(|()| Self {
            prefix,
            scratch: None,
        })
    }

    pub(super) fn is_kept(&self) -> bool {
        self.scratch.is_none()
    }
}
