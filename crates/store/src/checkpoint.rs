//! Lazy reading of a checkpoint.
//!
//! A read goes from a region of a tensor down to bytes in three steps:
//!
//! 1. The tensor's split rule gives the *parts* that the region reaches into.
//! 2. Within a part, the region is a series of *runs* of adjacent values.
//! 3. A part is cut, flat, into *shares*, each written by one rank as consecutive *entries*, the
//!    tensors of the shard files. A run lies in one or more entries, whose files `ShardReader` finds.
//!
//! No value reaches the caller before its block's checksum has been verified.

use crate::budget::sized;
use crate::checksum::hex_checksum;
use crate::entry::{Entry, entries_of};
use crate::shard_reader::ShardReader;
use crate::{Budget, Error, Location, MANIFEST, Manifest, Region, Result, TensorRecord};

const LARGEST_ATTACHMENT: u64 = 1 << 30;

/// A checkpoint, opened by its manifest alone. Files are opened, and blocks verified, as reads
/// reach them.
///
/// However many files the checkpoint has, at most four on a file system are kept open.
pub struct Checkpoint {
    folder: Location,
    manifest: Manifest,
    budget: Budget,
    shards: ShardReader,
}

impl Checkpoint {
    /// Reads and checks the manifest in `folder`.
    pub fn open(folder: impl Into<Location>, budget: Budget) -> Result<Self> {
        let folder = folder.into();
        let manifest = Manifest::read(&folder)?;
        let shards = ShardReader::new(folder.clone(), &manifest, budget);
        Ok(Self {
            folder,
            manifest,
            budget,
            shards,
        })
    }

    /// The checkpoint's folder.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// What the checkpoint holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// A small file stored with [`Manifest::attach`], if there is one of that name.
    pub fn attachment(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(attachment) = self.manifest.attachments.get(name) else {
            return Ok(None);
        };
        let file = self.folder.join(&attachment.file);
        let bytes = file.read(attachment.bytes.min(LARGEST_ATTACHMENT))?;
        if hex_checksum(&bytes) != attachment.checksum {
            let reason = "its checksum does not match";
            return Err(Error::damaged(&file.describe(), reason));
        }
        Ok(Some(bytes))
    }

    /// Fills `out` with a region of the tensor `name`, whichever way it was cut for writing.
    pub fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let Some(tensor) = self.manifest.tensors.get(name) else {
            let problem = format!("{} has no tensor `{name}`", self.folder);
            return Err(Error::Request(problem));
        };
        region.check(name, &tensor.shape, out.len())?;
        if region.is_empty() {
            return Ok(());
        }

        for index in tensor.split.parts_of(&tensor.shape, region) {
            let part_region = tensor.split.part(&tensor.shape, index);
            let part = Part {
                name,
                tensor,
                index,
                len: part_region.len(),
            };
            for run in region.runs_in(part_region.ranges()) {
                let out = &mut out[run.target..][..run.len];
                part.read(&self.manifest, &mut self.shards, run.source, out)?;
            }
        }
        Ok(())
    }

    /// Reads everything, checking every checksum and that no piece is missing. `on_progress` is
    /// told the bytes of tensors done so far.
    pub fn verify(&mut self, mut on_progress: impl FnMut(u64)) -> Result<()> {
        let manifest = &self.manifest;
        // Headers come first, so that a missing file is reported before any long reading.
        self.shards.check_headers(manifest)?;

        let window_len = self.budget.window_len();
        let mut buffer = Vec::new();
        let mut bytes_done = 0;
        for writer in self.shards.writers() {
            for entry in entries_of(manifest, writer) {
                let mut reader = self.shards.find(manifest, writer, &entry)?;
                let entry_len = entry.range.len();
                for start in (0..entry_len).step_by(window_len) {
                    let values = sized(&mut buffer, window_len.min(entry_len - start));
                    reader.read(start, values)?;
                    bytes_done += (values.len() * entry.tensor.dtype.size()) as u64;
                    on_progress(bytes_done);
                }
            }
        }
        if bytes_done != manifest.tensor_bytes() {
            return Err(Error::damaged(
                &self.folder.join(MANIFEST).describe(),
                "it lists no file for some writers",
            ));
        }

        for name in manifest.attachment_names() {
            self.attachment(name)?;
        }
        Ok(())
    }
}

/// One of the parts into which a tensor was cut for writing.
struct Part<'a> {
    name: &'a str,
    tensor: &'a TensorRecord,
    index: usize,
    /// The number of values in the part.
    len: usize,
}

impl Part<'_> {
    /// Fills `out` with the part's values from number `at` on, an entry at a time.
    fn read(
        &self,
        manifest: &Manifest,
        shards: &mut ShardReader,
        mut at: usize,
        mut out: &mut [f32],
    ) -> Result<()> {
        while !out.is_empty() {
            // A share is stored as consecutive entries of `entry_values` values.
            let share = self.tensor.split.share_at(self.index, self.len, at);
            let at_in_entry = (at - share.range.start) % manifest.entry_values;
            let entry_start = at - at_in_entry;
            let entry_end = share.range.end.min(entry_start + manifest.entry_values);
            let entry = Entry {
                name: self.name,
                tensor: self.tensor,
                part: self.index,
                range: entry_start..entry_end,
            };

            let count = out.len().min(entry_end - at);
            let (values, rest) = out.split_at_mut(count);
            let mut reader = shards.find(manifest, share.writer, &entry)?;
            reader.read(at_in_entry, values)?;

            at += count;
            out = rest;
        }
        Ok(())
    }
}
