//! A file that appears under its name only once it is whole.
//!
//! The bytes go to a hidden `.NAME.partial` beside the destination, which is renamed at the end.
//! The hidden file is locked while it is open, so processes that write the same file take turns.
//! If a killed process leaves a hidden file behind, the next attempt reuses it.
//!
//! On a file system without locks, each process writes a hidden file of its own. They all write the
//! same bytes, so it does not matter whose is renamed last.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use ashloom_store::Location;

use crate::{Error, Result};

const BUFFER_BYTES: usize = 256 << 10;

/// A file that is being written. Dropping it before [`PartialFile::commit`] removes it.
pub(crate) struct PartialFile {
    writer: BufWriter<File>,
    partial_path: PathBuf,
    path: PathBuf,
    is_committed: bool,
}

impl PartialFile {
    /// Starts an empty file, after waiting for any other process that is writing the same one.
    pub(crate) fn create(path: PathBuf) -> Result<Self> {
        let name = path.file_name().unwrap_or_default();
        let partial_path = path.with_file_name(format!(".{}.partial", name.display()));
        let (file, partial_path) = open_exclusive(partial_path).map_err(|error| {
            Error::Input(format!(
                "cannot write {}: {error}; choose another place",
                path.display()
            ))
        })?;

        Ok(Self {
            writer: BufWriter::with_capacity(BUFFER_BYTES, file),
            partial_path,
            path,
            is_committed: false,
        })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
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

    /// Waits until all that was written is on the disk.
    pub(super) fn sync(&mut self) -> Result<()> {
        self.flushed()?
            .sync_all()
            .map_err(Error::io("write", &self.path))
    }

    /// Gives the file its name. Call [`PartialFile::sync`] first if it must survive a power cut.
    pub(crate) fn commit(mut self) -> Result<()> {
        // Dropping the buffer would flush it too, but lose the error.
        self.flushed()?;
        fs::rename(&self.partial_path, &self.path).map_err(Error::io("write", &self.path))?;
        self.is_committed = true;
        Ok(())
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = fs::remove_file(&self.partial_path);
        }
    }
}

/// Creates the folder that `path` will be in. `remedy` ends the message if that fails.
pub(super) fn create_parent(path: &Path, remedy: &str) -> Result<()> {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => Location::from(folder)
            .create_folder()
            .map_err(|error| Error::Input(format!("{error}; {remedy}"))),
        _ => Ok(()),
    }
}

/// Opens or creates the file at `path`, waits for its lock, and only then empties it. Returns
/// another file, and its path, if there are no locks.
fn open_exclusive(path: PathBuf) -> io::Result<(File, PathBuf)> {
    loop {
        let file = File::options()
            .create(true)
            .truncate(false)
            .read(true)
            .write(true)
            .open(&path)?;
        if file.lock().is_err() {
            let _ = fs::remove_file(&path);
            let folder = path.parent().unwrap_or(Path::new("."));
            let mut own = tempfile::Builder::new();
            own.prefix(path.file_name().unwrap_or_default());
            let created = own.make_in(folder, |path| File::create_new(path))?;
            return created.keep().map_err(|error| error.error);
        }

        // The process that held the lock may have renamed or removed the file. Then start again.
        if is_still_at(&file, &path) {
            file.set_len(0)?;
            return Ok((file, path));
        }
    }
}

#[cfg(unix)]
fn is_still_at(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    match (file.metadata(), path.metadata()) {
        (Ok(opened), Ok(named)) => opened.ino() == named.ino(),
        _ => false,
    }
}

#[cfg(not(unix))]
fn is_still_at(_: &File, path: &Path) -> bool {
    path.exists()
}
