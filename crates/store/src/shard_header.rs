//! The parsed header of a shard file, and a cache of such headers.
//!
//! A header here includes the file's table of block checksums, and has been checked against the
//! manifest's digest. It does not depend on the file being open, so a reader can keep many more
//! headers than descriptors.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::checksum::{CHECKSUM_BYTES, CHECKSUMS, file_digest};
use crate::header::Header;
use crate::stream::ReadAhead;
use crate::{Dtype, Error, FileRecord, Result};

/// Where an entry lies in its file.
#[derive(Clone, Copy)]
pub(crate) struct StoredEntry {
    /// The entry's key is kept only as a 128-bit hash, which lets about three times as many headers
    /// fit into the budget.
    key_hash: u128,
    pub dtype: Dtype,
    /// The number of values.
    pub len: usize,
    /// The file offset of the first value.
    pub offset: u64,
    /// The number of the entry's first block among all blocks of the file.
    pub first_block: usize,
}

pub(crate) struct ShardHeader {
    /// Sorted by `key_hash`.
    entries: Vec<StoredEntry>,
    /// From the least key of an entry to the greatest.
    key_range: RangeInclusive<String>,
    block_checksums: Vec<u8>,
}

impl ShardHeader {
    pub(crate) fn read(
        file: &mut ReadAhead,
        record: &FileRecord,
        block_bytes: usize,
    ) -> Result<Self> {
        let header = Header::read(file)?;
        let path = file.path();
        let mismatch = || Error::damaged(&path, "its header does not match the manifest");

        // Blocks are numbered in the order in which the entries lie in the file.
        let mut keys = header.table.offset_keys();
        keys.retain(|key| key != CHECKSUMS);
        let mut entries = Vec::with_capacity(keys.len());
        let mut block_count = 0;
        for key in &keys {
            let info = header.table.info(key).ok_or_else(mismatch)?;
            let dtype = Dtype::from_header(info.dtype).ok_or_else(mismatch)?;
            let (start, end) = info.data_offsets;
            entries.push(StoredEntry {
                key_hash: xxh3_128(key.as_bytes()),
                dtype,
                len: (end - start) / dtype.size(),
                offset: header.file_offset(start),
                first_block: block_count,
            });
            block_count += (end - start).div_ceil(block_bytes);
        }
        entries.sort_unstable_by_key(|entry| entry.key_hash);

        let info = header.table.info(CHECKSUMS).ok_or_else(mismatch)?;
        let (start, end) = info.data_offsets;
        if end - start != CHECKSUM_BYTES * block_count {
            return Err(mismatch());
        }
        let mut block_checksums = vec![0; end - start];
        file.read_at(header.file_offset(start), &mut block_checksums)?;
        if file_digest(&header.bytes, &block_checksums) != record.digest {
            return Err(mismatch());
        }

        let least_key = keys.iter().min().cloned().unwrap_or_default();
        let greatest_key = keys.iter().max().cloned().unwrap_or_default();
        Ok(Self {
            entries,
            key_range: least_key..=greatest_key,
            block_checksums,
        })
    }

    pub(crate) fn entry(&self, key: &str) -> Option<StoredEntry> {
        let key_hash = xxh3_128(key.as_bytes());
        let position = self
            .entries
            .binary_search_by_key(&key_hash, |entry| entry.key_hash)
            .ok()?;
        Some(self.entries[position])
    }

    pub(crate) fn block_checksum(&self, block_number: usize) -> &[u8] {
        &self.block_checksums[CHECKSUM_BYTES * block_number..][..CHECKSUM_BYTES]
    }

    /// About how much memory the header takes.
    fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(self.entries.as_slice()) + self.block_checksums.len()
    }
}

/// Headers by the index of their file in the manifest, within a limit on their memory.
pub(crate) struct HeaderCache {
    headers: HashMap<usize, Arc<ShardHeader>>,
    /// The keys of `headers`, in a form from which one can be drawn.
    cached_files: Vec<usize>,
    bytes: usize,
    most_bytes: usize,
    evictions: u64,
    /// The key range of every header that was ever read. A range outlives its header, so that a
    /// search need not read a header again only to learn that the entry is in another file.
    key_ranges: HashMap<usize, RangeInclusive<String>>,
}

impl HeaderCache {
    pub(crate) fn new(most_bytes: usize) -> Self {
        Self {
            headers: HashMap::new(),
            cached_files: Vec::new(),
            bytes: 0,
            most_bytes,
            evictions: 0,
            key_ranges: HashMap::new(),
        }
    }

    pub(crate) fn get(&self, file: usize) -> Option<Arc<ShardHeader>> {
        self.headers.get(&file).cloned()
    }

    /// False if the file is known not to hold `key`.
    pub(crate) fn may_hold(&self, file: usize, key: &String) -> bool {
        match self.key_ranges.get(&file) {
            Some(key_range) => key_range.contains(key),
            None => true,
        }
    }

    /// Adds a header that is not cached. The newest header is kept even if it passes the limit.
    pub(crate) fn insert(&mut self, file: usize, header: Arc<ShardHeader>) {
        while self.bytes > self.most_bytes {
            self.evict_one();
        }
        self.bytes += header.bytes();
        self.key_ranges.insert(file, header.key_range.clone());
        self.cached_files.push(file);
        self.headers.insert(file, header);
    }

    /// Evicts a pseudo-random header. Reading visits the same files in the same order for each
    /// tensor, so evicting the least recently used would always drop the header needed next.
    fn evict_one(&mut self) {
        self.evictions += 1;
        let draw = xxh3_64(&self.evictions.to_le_bytes());
        let position = draw as usize % self.cached_files.len();
        let file = self.cached_files.swap_remove(position);
        if let Some(header) = self.headers.remove(&file) {
            self.bytes -= header.bytes();
        }
    }
}
