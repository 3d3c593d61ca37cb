//! Finds entries among the files of a checkpoint.
//!
//! A checkpoint may have hundreds of files, with a piece of every tensor in each. Parsing a header
//! costs far more than opening a file, and descriptors are scarcer than memory, so the two are kept
//! apart:
//!
//! - Parsed headers stay cached for as long as they fit into their share of the budget.
//! - Only the few most recently used files stay open, and only the last one used has buffers.
//!
//! A file that is opened again is still read against its cached checksums, so a file that changed
//! in between is reported as damaged.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::entry::Entry;
use crate::shard_file::ShardFile;
use crate::shard_header::{HeaderCache, ShardHeader, StoredEntry};
use crate::stream::Buffers;
use crate::{Budget, Error, Location, MANIFEST, Manifest, Result};

/// Each rank has its own reader, and 128 ranks in one process must fit the usual limit of 1,024
/// descriptors.
const MOST_OPEN_FILES: usize = 4;
/// An open object holds no descriptor, and opening one costs a request.
const MOST_OPEN_OBJECTS: usize = 1024;

/// Files are known here by their index in the manifest, which every call is given.
pub(crate) struct ShardReader {
    files_by_writer: BTreeMap<usize, Vec<usize>>,
    headers: HeaderCache,
    open_files: OpenFiles,
}

/// Reads the values of one entry.
pub(crate) struct EntryReader<'a> {
    file: &'a mut ShardFile,
    header: Arc<ShardHeader>,
    entry: StoredEntry,
}

impl EntryReader<'_> {
    /// Fills `out` with the entry's values from number `start` on.
    pub(crate) fn read(&mut self, start: usize, out: &mut [f32]) -> Result<()> {
        self.file.read(&self.header, self.entry, start, out)
    }
}

impl ShardReader {
    pub(crate) fn new(folder: Location, manifest: &Manifest, budget: Budget) -> Self {
        let mut files_by_writer = BTreeMap::<usize, Vec<usize>>::new();
        for (index, file) in manifest.files.iter().enumerate() {
            files_by_writer.entry(file.writer).or_default().push(index);
        }
        Self {
            files_by_writer,
            headers: HeaderCache::new(budget.for_headers()),
            open_files: OpenFiles::new(folder, budget),
        }
    }

    /// The writers that have files, ascending.
    pub(crate) fn writers(&self) -> Vec<usize> {
        self.files_by_writer.keys().copied().collect()
    }

    /// Checks that every file is there, with the length and the header that the manifest records.
    pub(crate) fn check_headers(&mut self, manifest: &Manifest) -> Result<()> {
        for index in 0..manifest.files.len() {
            self.header(manifest, index)?;
        }
        Ok(())
    }

    /// Finds `entry` among the files of `writer`, and opens the file that holds it.
    pub(crate) fn find(
        &mut self,
        manifest: &Manifest,
        writer: usize,
        entry: &Entry,
    ) -> Result<EntryReader<'_>> {
        let key = entry.key();
        for index in self.candidates(writer, &key) {
            let header = self.header(manifest, index)?;
            if let Some(stored) = header.entry(&key)
                && stored.dtype == entry.tensor.dtype
                && stored.len == entry.range.len()
            {
                return Ok(EntryReader {
                    file: self.open_files.switch_to(manifest, index)?,
                    header,
                    entry: stored,
                });
            }
        }
        Err(Error::damaged(
            &self.open_files.folder.join(MANIFEST).describe(),
            format!("no file of writer {writer} holds `{key}`"),
        ))
    }

    /// The files of `writer` that may hold `key`. The file in use comes first, because reading
    /// another file's header would take away the buffers that it has read ahead.
    fn candidates(&self, writer: usize, key: &String) -> Vec<usize> {
        let mut files = self
            .files_by_writer
            .get(&writer)
            .cloned()
            .unwrap_or_default();
        files.retain(|&index| self.headers.may_hold(index, key));

        let in_use = self.open_files.in_use();
        files.sort_by_key(|&index| Some(index) != in_use);
        files
    }

    fn header(&mut self, manifest: &Manifest, index: usize) -> Result<Arc<ShardHeader>> {
        if let Some(header) = self.headers.get(index) {
            return Ok(header);
        }
        let file = self.open_files.switch_to(manifest, index)?;
        let header = Arc::new(file.read_header(&manifest.files[index])?);
        self.headers.insert(index, header.clone());
        Ok(header)
    }
}

/// The most recently used files.
struct OpenFiles {
    folder: Location,
    buffers: Buffers,
    most_open: usize,
    /// From the least recently used to the file in use.
    open: Vec<OpenFile>,
}

struct OpenFile {
    index: usize,
    file: ShardFile,
}

impl OpenFiles {
    fn new(folder: Location, budget: Budget) -> Self {
        let most_open = if folder.is_in_object_store() {
            MOST_OPEN_OBJECTS
        } else {
            MOST_OPEN_FILES
        };
        Self {
            folder,
            buffers: Buffers::new(budget),
            most_open,
            open: Vec::new(),
        }
    }

    fn in_use(&self) -> Option<usize> {
        self.open.last().map(|open| open.index)
    }

    /// Makes file `index` the one in use, opening it if need be.
    fn switch_to(&mut self, manifest: &Manifest, index: usize) -> Result<&mut ShardFile> {
        if let Some(previous) = self.open.last_mut()
            && previous.index != index
        {
            previous.file.release();
        }

        let file = match self.open.iter().rposition(|open| open.index == index) {
            Some(position) => self.open.remove(position).file,
            None => {
                if self.open.len() == self.most_open {
                    self.open.remove(0);
                }
                let record = &manifest.files[index];
                ShardFile::open(&self.folder, record, manifest.block_bytes, &self.buffers)?
            }
        };
        let in_use = self.open.push_mut(OpenFile { index, file });
        Ok(&mut in_use.file)
    }
}
