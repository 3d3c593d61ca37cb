//! Files of data, mapped into memory.

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;

use crate::{Error, Result};

/// Maps a whole file for reading.
///
/// A mapping needs no open descriptor, so a corpus may have tens of thousands of files.
#[expect(unsafe_code)]
pub(super) fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).map_err(Error::unreadable(path))?;
    // SAFETY: the bytes are only copied out, as integers of which any value is valid. Ashloom
    // replaces data files by renaming and never changes one in place; the manual asks users not to
    // rewrite a file that a run is reading.
    let map = unsafe { Mmap::map(&file) }.map_err(|error| {
        Error::Input(format!(
            "cannot map {} into memory ({error}); give regular files, and fewer than 60,000 of \
             them",
            path.display()
        ))
    })?;

    // Samples are shuffled, so reading ahead would only fill the page cache.
    #[cfg(unix)]
    let _ = map.advise(memmap2::Advice::Random);
    Ok(map)
}

/// `len` bytes from `start` on. The kernel is asked to load them in one read, rather than with a
/// fault for each page.
pub(super) fn window(map: &Mmap, start: usize, len: usize) -> &[u8] {
    #[cfg(unix)]
    let _ = map.advise_range(memmap2::Advice::WillNeed, start, len);
    &map[start..start + len]
}
