//! Where the text that a run is given is kept once it is tokenized.
//!
//! An entry's name is a hash of all that its tokens depend on: the settings, and each file's path,
//! size and times. Changed input therefore gets a new entry, and no entry is ever updated.

use std::env;
use std::hash::Hash;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use super::files::{DataFile, total_bytes};
use super::partial;
use crate::outputs::Guard;
use crate::{Error, Result};

/// Less text than this is tokenized anew each time, which takes a moment and leaves nothing behind.
const MIN_CACHED_BYTES: u64 = 1 << 20;
/// Raise this when the same files and settings come to give other tokens.
const CACHE_VERSION: u32 = 2;

/// The place for the tokens that are made from some files.
pub(super) struct CacheEntry {
    /// The path of the entry's files, without their extensions.
    pub prefix: PathBuf,
    /// The folder of an entry that is not worth keeping, which is removed when the entry is
    /// dropped. Files that are mapped by then stay readable.
    temporary_folder: Option<TempDir>,
}

impl CacheEntry {
    /// The entry for `files` in `folder`, or else in the default cache. `settings` is everything
    /// besides the files that the tokens depend on.
    pub(super) fn new(
        files: &[DataFile],
        settings: impl Hash,
        folder: Option<&Path>,
    ) -> Result<Self> {
        // A pipe has no identity to know it by later.
        let has_pipe = files.iter().any(|file| !file.path.is_file());
        if has_pipe || total_bytes(files) < MIN_CACHED_BYTES {
            return Self::temporary();
        }

        let key = cache_key(files, settings)?;
        let remedy = "set data.cache or ASHLOOM_CACHE to a folder that you can write to";
        let Some(folder) = folder.map(Path::to_owned).or_else(default_folder) else {
            return Err(Error::Input(format!(
                "there is no home folder for a cache; {remedy}"
            )));
        };

        Guard::default().check_folder(&folder, "data.cache")?;
        let prefix = folder.join(format!("{key:032x}"));
        partial::create_parent(&prefix, remedy)?;
        Ok(Self {
            prefix,
            temporary_folder: None,
        })
    }

    fn temporary() -> Result<Self> {
        let folder = tempfile::tempdir().map_err(Error::io("write to", &env::temp_dir()))?;
        Ok(Self {
            prefix: folder.path().join("tokens"),
            temporary_folder: Some(folder),
        })
    }

    /// Whether the entry's files stay for later runs.
    pub(super) fn is_persistent(&self) -> bool {
        self.temporary_folder.is_none()
    }
}

fn cache_key(files: &[DataFile], settings: impl Hash) -> Result<u128> {
    let mut hasher = Xxh3::new();
    CACHE_VERSION.hash(&mut hasher);
    settings.hash(&mut hasher);

    for DataFile { path, format } in files {
        format.hash(&mut hasher);
        let metadata = path.metadata().map_err(Error::unreadable(path))?;
        path.canonicalize().ok().hash(&mut hasher);
        metadata.len().hash(&mut hasher);
        metadata.modified().ok().hash(&mut hasher);

        // A program can set the modification time back, but not the time of the last change.
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            metadata.ctime().hash(&mut hasher);
            metadata.ctime_nsec().hash(&mut hasher);
        }
    }
    Ok(hasher.digest128())
}

fn default_folder() -> Option<PathBuf> {
    if let Some(folder) = path_from_env("ASHLOOM_CACHE") {
        return Some(folder);
    }
    let user_cache = match path_from_env("XDG_CACHE_HOME") {
        Some(folder) => folder,
        None => env::home_dir()?.join(".cache"),
    };
    Some(user_cache.join("ashloom"))
}

/// An environment variable that is set and not empty.
fn path_from_env(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.into())
}
