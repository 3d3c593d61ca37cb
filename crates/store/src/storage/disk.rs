//! The machine's own file systems, used without filling the page cache.
//!
//! Cached pages count against a job's memory limit. Direct I/O makes none. Where a file system lacks it, each part is
//! synced, since dirty pages cannot be dropped, and then dropped.

use std::fs::{self, File};
use std::io::{ErrorKind, Result};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::buffer::Buffer;
use super::interface::{FileSystem, Kind, Sink, Source, Storage};

pub(crate) struct Disk;

struct DiskFile {
    file: File,
    len: u64,
    is_direct: AtomicBool,
}

impl Storage for Disk {
    fn create(&self, path: &Path, len: u64) -> Result<Box<dyn Sink>> {
        let file = File::create_new(path)?;
        // Writes into reserved space need not wait for each other, and a full disk shows at once.
        system::reserve(&file, len)?;
        Ok(Box::new(DiskFile::new(file, len)))
    }

    fn open(&self, path: &Path) -> Result<Box<dyn Source>> {
        // Opening a pipe would wait for ever.
        if !fs::metadata(path)?.is_file() {
            return Err(std::io::Error::new(
                ErrorKind::NotFound,
                "it is not a regular file",
            ));
        }
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        Ok(Box::new(DiskFile::new(file, len)))
    }

    fn list(&self, path: &Path) -> Result<Vec<String>> {
        fs::read_dir(or_current(path))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn remove(&self, path: &Path) -> Result<()> {
        if fs::symlink_metadata(path)?.is_dir() {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(path)
        }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::FileSystem(self)
    }
}

impl FileSystem for Disk {
    fn create_folder(&self, path: &Path) -> Result<()> {
        fs::create_dir(or_current(path))
    }

    fn sync_folder(&self, path: &Path) -> Result<()> {
        if !cfg!(unix) {
            return Ok(());
        }
        match File::open(or_current(path)).and_then(|folder| folder.sync_all()) {
            // A folder that cannot be read is not ours to sync, and some network file systems cannot sync any.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied | ErrorKind::InvalidInput | ErrorKind::Unsupported
                ) =>
            {
                Ok(())
            }
            synced => synced,
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to)
    }
}

fn or_current(path: &Path) -> &Path {
    if path.as_os_str().is_empty() {
        Path::new(".")
    } else {
        path
    }
}

impl DiskFile {
    fn new(file: File, len: u64) -> Self {
        Self {
            is_direct: AtomicBool::new(system::set_direct(&file, true)),
            file,
            len,
        }
    }

    /// Runs a direct transfer. Returns false if the caller must go through the page cache instead:
    /// some file systems accept direct I/O only until it is tried.
    fn try_direct(&self, transfer: impl FnOnce() -> Result<()>) -> Result<bool> {
        if !self.is_direct.load(Relaxed) {
            return Ok(false);
        }
        match transfer() {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                system::set_direct(&self.file, false);
                self.is_direct.store(false, Relaxed);
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    fn write_all(&self, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let result = system::write_at(&self.file, bytes, offset);
            let written = bytes_moved(result, ErrorKind::WriteZero)?;
            offset += written as u64;
            bytes = &bytes[written..];
        }
        Ok(())
    }

    fn read_at_least(&self, offset: u64, bytes: &mut [u8], needed: usize) -> Result<()> {
        let mut read = 0;
        while read < needed {
            let result = system::read_at(&self.file, &mut bytes[read..], offset + read as u64);
            read += bytes_moved(result, ErrorKind::UnexpectedEof)?;
        }
        Ok(())
    }
}

/// The bytes that one call moved. None at all is the error `stalled`, unless a signal interrupted it.
fn bytes_moved(result: Result<usize>, stalled: ErrorKind) -> Result<usize> {
    match result {
        Ok(0) => Err(stalled.into()),
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
        result => result,
    }
}

impl Sink for DiskFile {
    fn write_part(&self, _: usize, offset: u64, part: &Arc<Buffer>) -> Result<()> {
        if self.try_direct(|| self.write_all(offset, part.in_whole_pages()))? {
            return Ok(());
        }
        self.write_all(offset, part)?;
        self.file.sync_data()?;
        system::drop_cached_pages(&self.file);
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        // Direct I/O wrote the last page whole, so the file may be too long.
        self.file.set_len(self.len)?;
        self.file.sync_all()?;
        system::drop_cached_pages(&self.file);
        Ok(())
    }
}

impl Source for DiskFile {
    fn size(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut Buffer) -> Result<()> {
        let needed = buffer.len();
        if self.try_direct(|| self.read_at_least(offset, buffer.in_whole_pages_mut(), needed))? {
            return Ok(());
        }
        self.read_at_least(offset, buffer, needed)?;
        system::drop_cached_pages(&self.file);
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;

    use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate, fcntl_setfl};
    use rustix::io::Errno;

    pub(super) use super::positioned::*;

    pub(super) fn set_direct(file: &File, is_direct: bool) -> bool {
        // The kernel's read-ahead is turned off: `ReadAhead` does that job within the budget.
        let _ = fadvise(file, 0, None, Advice::Random);
        let flags = if is_direct {
            OFlags::DIRECT
        } else {
            OFlags::empty()
        };
        fcntl_setfl(file, flags).is_ok()
    }

    pub(super) fn drop_cached_pages(file: &File) {
        let _ = fadvise(file, 0, None, Advice::DontNeed);
    }

    pub(super) fn reserve(file: &File, len: u64) -> std::io::Result<()> {
        match fallocate(file, FallocateFlags::empty(), 0, len) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Elsewhere the system manages its cache as it sees fit.
#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;

    pub(super) use super::positioned::*;

    pub(super) fn set_direct(_: &File, _: bool) -> bool {
        false
    }

    pub(super) fn drop_cached_pages(_: &File) {}

    pub(super) fn reserve(_: &File, _: u64) -> std::io::Result<()> {
        Ok(())
    }
}

mod positioned {
    use std::fs::File;
    use std::io::Result;

    pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> Result<usize> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::read_at(file, bytes, offset);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_read(file, bytes, offset);
    }

    pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> Result<usize> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::write_at(file, bytes, offset);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_write(file, bytes, offset);
    }
}

#[test]
fn files_also_work_through_the_page_cache() {
    let folder = tempfile::tempdir().unwrap();
    let file = File::create_new(folder.path().join("file")).unwrap();
    let cached = DiskFile {
        file,
        len: 4099,
        is_direct: AtomicBool::new(false),
    };
    for (index, offset, len) in [(1, 4096, 3), (0, 0, 4096)] {
        let mut part = Buffer::with_capacity(4096);
        part.extend(&vec![index as u8 + 1; len]);
        cached.write_part(index, offset, &Arc::new(part)).unwrap();
    }
    cached.finish().unwrap();
    let mut read = Buffer::with_capacity(8192);
    read.resize(4099);
    cached.read_at(0, &mut read).unwrap();
    assert_eq!(*read, [vec![1; 4096], vec![2; 3]].concat());
    assert_eq!(fs::read(folder.path().join("file")).unwrap(), *read);
}
