//! A file or folder in some storage.

use std::ffi::OsStr;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::storage::{Disk, FileSystem, Kind, Storage};
use crate::{Error, Result};

/// A file or folder on disk, in an object store, or in a [`Storage`] of your own.
#[derive(Clone)]
pub struct Location {
    storage: Arc<dyn Storage>,
    path: PathBuf,
    /// Whether `storage` is the machine's own file system, so that `path` works with `std::fs`.
    is_on_disk: bool,
}

impl<P: AsRef<OsStr> + ?Sized> From<&P> for Location {
    fn from(path: &P) -> Self {
        PathBuf::from(path).into()
    }
}

impl From<PathBuf> for Location {
    fn from(path: PathBuf) -> Self {
        Self {
            storage: Arc::new(Disk),
            path,
            is_on_disk: true,
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.describe().display().fmt(f)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.describe().fmt(f)
    }
}

impl PartialEq for Location {
    fn eq(&self, other: &Self) -> bool {
        self.describe() == other.describe()
    }
}

impl Eq for Location {}

/// Sixteen hex digits that no other attempt has.
pub(crate) fn unique_tag() -> String {
    let process_and_time = (std::process::id(), std::time::SystemTime::now());
    format!("{:016x}", RandomState::new().hash_one(process_and_time))
}

/// Whether `name` is one that a checkpoint gives its files in an object store. Those names hold a
/// unique tag, so they show that Ashloom wrote a file even before a manifest lists it.
pub fn is_tagged_name(name: &str) -> bool {
    let tag = match name.strip_prefix("shard-") {
        Some(shard) => shard.trim_end_matches(".safetensors").rsplit('-').next(),
        None => name.split_once('-').map(|(tag, _)| tag),
    };
    tag.is_some_and(|tag| tag.len() == 16 && tag.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

impl Location {
    /// A path within `storage`.
    pub fn new(storage: Arc<dyn Storage>, path: impl Into<PathBuf>) -> Self {
        Self {
            storage,
            path: path.into(),
            is_on_disk: false,
        }
    }

    /// A path on disk, or a URL such as `s3://bucket/run`, reached as the `AWS_` environment variables say.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_with(text, &[])
    }

    /// [`Location::parse`] with settings such as `aws_endpoint`, which override the variables of those names.
    pub fn parse_with(text: &str, settings: &[(&str, &str)]) -> Result<Self> {
        let refuse = |reason: &str| Error::Request(format!("cannot use {text}: {reason}"));
        match text.split_once("://") {
            None => Ok(text.into()),
            Some(("file", path)) => Ok(path.into()),
            Some(("s3", rest)) => match rest.split_once('/').unwrap_or((rest, "")) {
                ("", _) => Err(refuse("name a bucket, as in s3://bucket/run")),
                #[cfg(feature = "s3")]
                (bucket, path) => {
                    let store = crate::storage::S3::connect(bucket, settings)
                        .map_err(|error| refuse(&format!("{error}; check the AWS_ variables")))?;
                    Ok(Self::new(Arc::new(store), path.trim_matches('/')))
                }
                #[cfg(not(feature = "s3"))]
                _ => {
                    let _ = settings;
                    Err(refuse(
                        "this build has no S3 support; turn on the feature `s3`",
                    ))
                }
            },
            Some(_) => Err(refuse(
                "the only object store is s3://; reach others through their S3 interface, with AWS_ENDPOINT_URL",
            )),
        }
    }

    /// The file or folder `name` within this one.
    #[must_use]
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        self.with_path(self.path.join(name))
    }

    /// Its path within its storage; on disk, the usual one.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its path or URL, as messages show it.
    pub fn describe(&self) -> PathBuf {
        self.storage.describe(&self.path)
    }

    /// Whether it is in an object store, which has neither renaming nor locks.
    pub fn is_in_object_store(&self) -> bool {
        self.file_system().is_none()
    }

    /// Whether it is on the machine's own file systems.
    #[doc(hidden)]
    pub fn is_on_disk(&self) -> bool {
        self.is_on_disk
    }

    /// Whether it is a file.
    pub fn is_file(&self) -> Result<bool> {
        match self.storage.open(&self.path) {
            Err(error) if is_absent(&error) => Ok(false),
            opened => opened.map(|_| true).map_err(self.failed("open")),
        }
    }

    /// The names in this folder; none if it does not exist.
    pub fn list(&self) -> Result<Vec<String>> {
        match self.storage.list(&self.path) {
            Err(error) if is_absent(&error) => Ok(Vec::new()),
            listed => listed.map_err(self.failed("list")),
        }
    }

    /// Removes this file, or this folder and all in it, if it exists.
    pub fn remove(&self) -> Result<()> {
        match self.storage.remove(&self.path) {
            Err(error) if is_absent(&error) => Ok(()),
            removed => removed.map_err(self.failed("remove")),
        }
    }

    pub(crate) fn storage(&self) -> &dyn Storage {
        &*self.storage
    }

    pub(crate) fn file_system(&self) -> Option<&dyn FileSystem> {
        if let Kind::FileSystem(system) = self.storage.kind() {
            Some(system)
        } else {
            None
        }
    }

    pub(crate) fn parent(&self) -> Self {
        self.with_path(self.path.parent().unwrap_or(&self.path))
    }

    /// Another place in the same storage.
    #[doc(hidden)]
    pub fn with_path(&self, path: impl Into<PathBuf>) -> Self {
        Self {
            storage: self.storage.clone(),
            path: path.into(),
            is_on_disk: self.is_on_disk,
        }
    }

    /// Describes a failed `action` on this location, for `map_err`.
    pub(crate) fn failed(&self, action: &'static str) -> impl FnOnce(io::Error) -> Error {
        move |source| Error::Io {
            action,
            path: self.describe(),
            source,
        }
    }
}

/// Whether `name` is a file's name alone, which cannot lead out of its folder.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0']) && name.len() <= 255
}
