//! A file that appears under its name only once it is whole.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use ashloom_store::Location;

use crate::{Error, Result};

/// Written as a hidden file beside its destination. What a kill leaves of that, the next attempt reuses.
pub(super) struct PartialFile {
    writer: BufWriter<File>,
    partial: PathBuf,
    path: PathBuf,
    is_committed: bool,
}

impl PartialFile {
    /// Waits for any other process that is writing the same file.
    pub(super) fn create(path: PathBuf) -> Result<Self> {
        let partial = path.with_file_name(format!(
            ".{}.partial",
            path.file_name().unwrap_or_default().display()
        ));
        let open = || loop {
            let file = File::options()
                .create(true)
                .truncate(false)
                .read(true)
                .write(true)
                .open(&partial)?;
            // Some cluster file systems have no locks, and must still be usable.
            let _ = file.lock();
            // The process that held the lock has renamed or removed its file.
            if is_at(&file, &partial) {
                return file.set_len(0).map(|()| file);
            }
        };
        let file = open().map_err(|error: std::io::Error| {
            Error::Input(format!(
                "cannot write {}: {error}; choose another place",
                path.display()
            ))
        })?;
        Ok(Self {
            writer: BufWriter::with_capacity(256 << 10, file),
            partial,
            path,
            is_committed: false,
        })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer
            .write_all(bytes)
            .map_err(Error::io("write", &self.path))
    }

    /// The file with all that was written so far.
    pub(super) fn flushed(&mut self) -> Result<&File> {
        self.writer
            .flush()
            .map_err(Error::io("write", &self.path))?;
        Ok(self.writer.get_ref())
    }

    pub(super) fn sync(&mut self) -> Result<()> {
        self.flushed()?
            .sync_all()
            .map_err(Error::io("write", &self.path))
    }

    /// Gives the file its name. Call [`PartialFile::sync`] first.
    pub(super) fn commit(mut self) -> Result<()> {
        fs::rename(&self.partial, &self.path).map_err(Error::io("write", &self.path))?;
        self.is_committed = true;
        Ok(())
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = fs::remove_file(&self.partial);
        }
    }
}

/// Creates the folder that `path` will be in.
pub(super) fn create_parent(path: &Path, remedy: &str) -> Result<()> {
    let Some(folder) = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
    else {
        return Ok(());
    };
    Location::from(folder)
        .create_folder()
        .map_err(|error| Error::Input(format!("{error}; {remedy}")))
}

#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    file.metadata()
        .is_ok_and(|own| path.metadata().is_ok_and(|named| own.ino() == named.ino()))
}

#[cfg(not(unix))]
fn is_at(_: &File, path: &Path) -> bool {
    path.exists()
}
