//! Files that keep their use of the page cache within a window, and durable small writes.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::{Budget, Error, Result};

/// Asks the system to forget the file's clean pages. Advice only: where it does not exist, I/O still works.
fn drop_cached_pages(file: &File) {
    #[cfg(any(target_os = "linux", target_os = "android", target_os = "freebsd"))]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "freebsd")))]
    let _ = file;
}

pub(crate) struct FileWriter {
    file: File,
    path: PathBuf,
    window: u64,
    unsynced: u64,
}

impl FileWriter {
    pub(crate) fn create(path: PathBuf, budget: Budget) -> Result<Self> {
        let file = File::create_new(&path).map_err(Error::io("create", &path))?;
        Ok(Self { file, path, window: budget.window(), unsynced: 0 })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.unsynced + bytes.len() as u64 > self.window {
            self.sync()?;
        }
        self.unsynced += bytes.len() as u64;
        self.file.write_all(bytes).map_err(Error::io("write", &self.path))
    }

    /// Dirty pages cannot be dropped, so they are synced first.
    pub(crate) fn sync(&mut self) -> Result<()> {
        self.file.sync_data().map_err(Error::io("write", &self.path))?;
        drop_cached_pages(&self.file);
        self.unsynced = 0;
        Ok(())
    }
}

pub(crate) struct FileReader {
    file: File,
    path: PathBuf,
    len: u64,
    window: u64,
    /// The span of the file that reads may have cached.
    cached: Option<(u64, u64)>,
}

impl FileReader {
    pub(crate) fn open(path: PathBuf, budget: Budget) -> Result<Self> {
        let file = File::open(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::damaged(&path, "it is missing"),
            _ => Error::io("open", &path)(error),
        })?;
        let len = file.metadata().map_err(Error::io("read", &path))?.len();
        Ok(Self { file, path, len, window: budget.window(), cached: None })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let end = offset + bytes.len() as u64;
        if self.cached.is_some_and(|(low, high)| high.max(end) - low.min(offset) > self.window) {
            self.release();
        }
        self.cached = Some(self.cached.map_or((offset, end), |(low, high)| (low.min(offset), high.max(end))));
        self.file.seek(SeekFrom::Start(offset)).and_then(|_| self.file.read_exact(bytes)).map_err(|error| {
            match error.kind() {
                ErrorKind::UnexpectedEof => Error::damaged(&self.path, "it ends too early"),
                _ => Error::io("read", &self.path)(error),
            }
        })
    }

    /// Gives back the page cache that reads have used.
    pub(crate) fn release(&mut self) {
        if self.cached.take().is_some() {
            drop_cached_pages(&self.file);
        }
    }
}

impl Drop for FileReader {
    fn drop(&mut self) {
        self.release();
    }
}

/// Replaces the file at `path`, so that a crash at any instant leaves either the old contents or the new.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file = File::create(&temporary).map_err(Error::io("create", &temporary))?;
    file.write_all(bytes).and_then(|()| file.sync_all()).map_err(Error::io("write", &temporary))?;
    fs::rename(&temporary, path).map_err(Error::io("replace", path))?;
    sync_folder(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))
}

/// Makes the names in a folder durable.
pub fn sync_folder(path: &Path) -> Result<()> {
    if cfg!(unix) {
        File::open(path).and_then(|folder| folder.sync_all()).map_err(Error::io("sync", path))
    } else {
        Ok(())
    }
}

/// Whether `name` is a file's name alone, which cannot lead out of its folder.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0'])
}
