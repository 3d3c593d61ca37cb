//! Verified reads from one open file of a checkpoint.
//!
//! A checksum covers a block, so a file is always read in whole blocks, however few values are
//! wanted. Blocks count from the start of their entry, and an entry's last block may be short.

use crate::checksum::block_checksum;
use crate::shard_header::{ShardHeader, StoredEntry};
use crate::stream::{Buffers, ReadAhead};
use crate::{Dtype, Error, FileRecord, Location, Result};

pub(crate) struct ShardFile {
    file: ReadAhead,
    block_bytes: usize,
    /// The last block that could not be read straight into the caller's buffer. The next run of
    /// values usually continues in that block.
    cached_block: Vec<u8>,
    /// The cached block's number within the file.
    cached_block_number: Option<usize>,
}

impl ShardFile {
    /// Opens the file and checks its length, without reading from it.
    pub(crate) fn open(
        folder: &Location,
        record: &FileRecord,
        block_bytes: usize,
        buffers: &Buffers,
    ) -> Result<Self> {
        let file = ReadAhead::open(folder.join(&record.name), buffers)?;
        if file.len() != record.bytes {
            let reason = format!("it has {} bytes, not {}", file.len(), record.bytes);
            return Err(Error::damaged(&file.path(), reason));
        }
        Ok(Self {
            file,
            block_bytes,
            cached_block: Vec::new(),
            cached_block_number: None,
        })
    }

    pub(crate) fn read_header(&mut self, record: &FileRecord) -> Result<ShardHeader> {
        ShardHeader::read(&mut self.file, record, self.block_bytes)
    }

    /// Fills `out` with the entry's values from number `start` on.
    pub(crate) fn read(
        &mut self,
        header: &ShardHeader,
        entry: StoredEntry,
        mut start: usize,
        mut out: &mut [f32],
    ) -> Result<()> {
        let value_bytes = entry.dtype.size();
        let values_per_block = self.block_bytes / value_bytes;

        let offset_of = |value: usize| entry.offset + (value.min(entry.len) * value_bytes) as u64;
        let last_block_end = (start + out.len()).next_multiple_of(values_per_block);
        self.file
            .hint_read_ahead(offset_of(last_block_end), offset_of(entry.len));

        while !out.is_empty() {
            let block = start / values_per_block;
            let skipped = start % values_per_block;
            let block_len = values_per_block.min(entry.len - block * values_per_block);
            let count = out.len().min(block_len - skipped);
            let (values, rest) = out.split_at_mut(count);

            if entry.dtype == Dtype::F32 && count == block_len {
                self.read_block(header, entry, block, bytemuck::cast_slice_mut(values))?;
            } else {
                let bytes = self.cache_block(header, entry, block, block_len * value_bytes)?;
                let wanted = &bytes[skipped * value_bytes..][..count * value_bytes];
                entry.dtype.decode(wanted, values);
            }

            start += count;
            out = rest;
        }
        Ok(())
    }

    /// Gives back all buffers, when reading moves on to another file.
    pub(crate) fn release(&mut self) {
        self.cached_block = Vec::new();
        self.cached_block_number = None;
        self.file.release();
    }

    /// The `len` bytes of the entry's block number `block`, read unless they are cached.
    fn cache_block(
        &mut self,
        header: &ShardHeader,
        entry: StoredEntry,
        block: usize,
        len: usize,
    ) -> Result<&[u8]> {
        let block_number = entry.first_block + block;
        if self.cached_block_number != Some(block_number) {
            // The cache stays empty if the read fails.
            self.cached_block_number = None;
            let mut bytes = std::mem::take(&mut self.cached_block);
            bytes.resize(len, 0);
            self.read_block(header, entry, block, &mut bytes)?;
            self.cached_block = bytes;
            self.cached_block_number = Some(block_number);
        }
        Ok(&self.cached_block)
    }

    /// Reads and verifies the entry's block number `block`.
    fn read_block(
        &mut self,
        header: &ShardHeader,
        entry: StoredEntry,
        block: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let offset = entry.offset + (block * self.block_bytes) as u64;
        self.file.read_at(offset, bytes)?;
        if block_checksum(bytes) != header.block_checksum(entry.first_block + block) {
            let reason = format!("the block at byte {offset} fails its checksum");
            return Err(Error::damaged(&self.file.path(), reason));
        }
        Ok(())
    }
}
