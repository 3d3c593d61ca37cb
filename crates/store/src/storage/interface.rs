//! The traits that a storage implements.

use std::io::Result;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::buffer::Buffer;

/// A tree of files. A missing file or folder is an error of the kind `NotFound`.
pub trait Storage: Send + Sync {
    /// How `path` appears in messages.
    fn describe(&self, path: &Path) -> PathBuf {
        path.to_owned()
    }

    /// Starts a new file that will have `len` bytes.
    fn create(&self, path: &Path, len: u64) -> Result<Box<dyn Sink>>;
    /// Opens a file.
    fn open(&self, path: &Path) -> Result<Box<dyn Source>>;
    /// The names in a folder.
    fn list(&self, path: &Path) -> Result<Vec<String>>;
    /// Removes a file, or a folder with all that is in it.
    fn remove(&self, path: &Path) -> Result<()>;
    /// What the storage offers to make a change atomic.
    fn kind(&self) -> Kind<'_>;
}

/// The two kinds of storage.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Kind<'a> {
    /// A checkpoint is committed by renaming.
    FileSystem(&'a dyn FileSystem),
    /// A checkpoint is committed by a conditional put of its manifest.
    ObjectStore(&'a dyn ObjectStore),
}

/// What a file system adds. A new name may be lost in a power cut until its folder is synced.
pub trait FileSystem {
    /// Creates a folder whose parent exists.
    fn create_folder(&self, path: &Path) -> Result<()>;
    /// Makes the names in a folder durable.
    fn sync_folder(&self, path: &Path) -> Result<()>;
    /// Renames a file, replacing any other, or a folder, atomically.
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;
}

/// What an object store adds. An object appears whole, or not at all.
pub trait ObjectStore {
    /// The fewest bytes that a part of an upload may have, the last excepted.
    fn least_part(&self) -> usize;
    /// Writes an object unless one exists, which is an error of the kind `AlreadyExists`.
    fn put_new(&self, path: &Path, bytes: &[u8]) -> Result<()>;
    /// Copies an object within the store.
    fn copy(&self, from: &Path, to: &Path) -> Result<()>;
}

/// A file being written, by several threads at once.
pub trait Sink: Send + Sync {
    /// Writes part number `index`, which starts at `offset`. There is always at least one.
    fn write_part(&self, index: usize, offset: u64, part: &Arc<Buffer>) -> Result<()>;
    /// Makes the file's contents durable, once every part is written.
    fn finish(&self) -> Result<()>;
}

/// A file being read, by several threads at once.
pub trait Source: Send + Sync {
    /// The file's length.
    fn size(&self) -> u64;
    /// Fills `buffer` from `offset`, a multiple of 4,096. The range lies within the file.
    fn read_at(&self, offset: u64, buffer: &mut Buffer) -> Result<()>;
}
