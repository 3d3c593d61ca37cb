//! Verified reads from one file of a checkpoint.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64;

use crate::header::Header;
use crate::manifest::hex_checksum;
use crate::stream::{Buffers, ReadAhead};
use crate::{Dtype, Error, FileRecord, Location, Result};

/// The file's last entry: a checksum for each block of each other entry. Last, so that a file is written in one pass.
pub(crate) const CHECKSUMS: &str = "__checksums__";

#[derive(Clone, Copy)]
pub(crate) struct StoredEntry {
    pub dtype: Dtype,
    pub len: usize,
    offset: u64,
    first_block: usize,
}

pub(crate) struct ShardFile {
    file: ReadAhead,
    entries: HashMap<String, StoredEntry>,
    checksums: Vec<u8>,
    block_bytes: usize,
    /// The last block that was needed only in part, and its number: the next run usually continues in it.
    block: Vec<u8>,
    block_number: Option<usize>,
}

impl ShardFile {
    pub(crate) fn open(
        folder: &Location,
        record: &FileRecord,
        block_bytes: usize,
        buffers: &Buffers,
    ) -> Result<Self> {
        let mut file = ReadAhead::open(folder.join(&record.name), buffers)?;
        let path = &file.path();
        if file.len() != record.bytes {
            return Err(Error::damaged(
                path,
                format!("it has {} bytes, not {}", file.len(), record.bytes),
            ));
        }
        let Header {
            table,
            bytes: header,
        } = Header::read(&mut file)?;
        let unexpected = || Error::damaged(path, "its header does not match the manifest");

        let (mut entries, mut blocks) = (HashMap::new(), 0);
        for name in table
            .offset_keys()
            .into_iter()
            .filter(|name| name != CHECKSUMS)
        {
            let info = table.info(&name).ok_or_else(unexpected)?;
            let (dtype, (start, end)) = (
                Dtype::from_header(info.dtype).ok_or_else(unexpected)?,
                info.data_offsets,
            );
            let (len, offset) = ((end - start) / dtype.size(), (header.len() + start) as u64);
            entries.insert(
                name,
                StoredEntry {
                    dtype,
                    len,
                    offset,
                    first_block: blocks,
                },
            );
            blocks += (end - start).div_ceil(block_bytes);
        }
        let (start, end) = table.info(CHECKSUMS).ok_or_else(unexpected)?.data_offsets;
        if end - start != 8 * blocks {
            return Err(unexpected());
        }
        let mut checksums = vec![0; end - start];
        file.read_at((header.len() + start) as u64, &mut checksums)?;
        if hex_checksum(&[header.as_slice(), &checksums].concat()) != record.digest {
            return Err(unexpected());
        }
        Ok(Self {
            file,
            entries,
            checksums,
            block_bytes,
            block: Vec::new(),
            block_number: None,
        })
    }

    pub(crate) fn entry(&self, name: &str) -> Option<StoredEntry> {
        self.entries.get(name).copied()
    }

    /// Fills `out` with the entry's values from `start` on.
    pub(crate) fn read(
        &mut self,
        entry: StoredEntry,
        mut start: usize,
        mut out: &mut [f32],
    ) -> Result<()> {
        let size = entry.dtype.size();
        let per_block = self.block_bytes / size;
        let byte_at = |value: usize| entry.offset + (value.min(entry.len) * size) as u64;
        self.file.expect(
            byte_at((start + out.len()).next_multiple_of(per_block)),
            byte_at(entry.len),
        );
        while !out.is_empty() {
            let (index, skip) = (start / per_block, start % per_block);
            let block_len = per_block.min(entry.len - index * per_block);
            let (now, rest) = out.split_at_mut(out.len().min(block_len - skip));
            if entry.dtype == Dtype::F32 && now.len() == block_len {
                self.read_block(entry, index, bytemuck::cast_slice_mut(now))?;
            } else {
                if self.block_number != Some(entry.first_block + index) {
                    let mut block = std::mem::take(&mut self.block);
                    block.resize(block_len * size, 0);
                    self.block_number = None;
                    self.read_block(entry, index, &mut block)?;
                    (self.block, self.block_number) = (block, Some(entry.first_block + index));
                }
                entry
                    .dtype
                    .decode(&self.block[skip * size..][..now.len() * size], now);
            }
            start += now.len();
            out = rest;
        }
        Ok(())
    }

    fn read_block(&mut self, entry: StoredEntry, index: usize, bytes: &mut [u8]) -> Result<()> {
        let offset = entry.offset + (index * self.block_bytes) as u64;
        self.file.read_at(offset, bytes)?;
        if xxh3_64(bytes).to_le_bytes() != self.checksums[8 * (entry.first_block + index)..][..8] {
            return Err(Error::damaged(
                &self.file.path(),
                format!("the block at byte {offset} fails its checksum"),
            ));
        }
        Ok(())
    }

    /// About how much memory its header and checksums take.
    pub(crate) fn table_bytes(&self) -> usize {
        self.checksums.len() + 160 * self.entries.len()
    }

    /// Gives back all memory but the header, when reading moves on to another file.
    pub(crate) fn release(&mut self) {
        (self.block, self.block_number) = (Vec::new(), None);
        self.file.release();
    }
}
