//! Streams one writer's pieces into safetensors files.
//!
//! The manifest says which entries a writer has, so each file's header and length are known before
//! any value is. A file is then written in one pass: the header, the values a window at a time, and
//! last the checksums of the blocks that went by.

use crate::budget::sized;
use crate::checksum::{CHECKSUM_BYTES, CHECKSUMS, block_checksum, file_digest};
use crate::entry::{Entry, entries_of};
use crate::header::{Header, HeaderItem};
use crate::location::unique_tag;
use crate::stream::WriteBehind;
use crate::{Budget, Error, FileRecord, Location, MANIFEST, Manifest, Region};

/// A file stays under 4 GiB, with room for its header and checksums.
const DATA_PER_FILE: u64 = (4 << 30) - (128 << 20);

/// What [`write_shard`] did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Written {
    /// For [`Manifest::files`].
    pub files: Vec<FileRecord>,
    /// The most bytes that its buffers had at once.
    pub peak_memory: u64,
}

/// Writes and syncs the pieces that the manifest's rules give to `writer`, creating `folder` if
/// need be.
///
/// `source` fills a buffer with a small region of the named tensor; nothing larger is ever held. It
/// is asked for tensors in the order of their names, and for each tensor's values in order.
pub fn write_shard<E: From<Error>>(
    folder: &Location,
    manifest: &Manifest,
    writer: usize,
    budget: Budget,
    source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<Written, E> {
    write_files(folder, manifest, writer, budget, DATA_PER_FILE, source)
}

/// [`write_shard`], with a limit of the caller's on the bytes of values in a file.
pub(crate) fn write_files<E: From<Error>>(
    folder: &Location,
    manifest: &Manifest,
    writer: usize,
    budget: Budget,
    data_per_file: u64,
    mut source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<Written, E> {
    manifest.check_tensors().map_err(Error::Request)?;
    folder.create_folder()?;
    if folder.join(MANIFEST).is_file()? && !folder.is_in_object_store() {
        return Err(Error::Exists(folder.describe()).into());
    }
    // An object store would let a writer from an earlier attempt replace a file of the same name.
    let tag = if folder.is_in_object_store() {
        format!("-{}", unique_tag())
    } else {
        String::new()
    };

    let mut shard_writer = ShardWriter {
        folder,
        writer,
        block_bytes: manifest.block_bytes,
        budget,
        values: Vec::new(),
        encoded: Vec::new(),
        written: Written::default(),
    };
    let files = group_into_files(entries_of(manifest, writer), Entry::bytes, data_per_file);
    for (index, entries) in files.iter().enumerate() {
        let name = format!("shard-{writer:05}-{index:03}{tag}.safetensors");
        shard_writer.write_file(name, entries, &mut source)?;
    }
    Ok(shard_writer.written)
}

/// What the files of one writer have in common.
struct ShardWriter<'a> {
    folder: &'a Location,
    writer: usize,
    block_bytes: usize,
    budget: Budget,
    /// A window of values from the source.
    values: Vec<f32>,
    /// A block of those values in their stored type.
    encoded: Vec<u8>,
    written: Written,
}

impl ShardWriter<'_> {
    fn write_file<E: From<Error>>(
        &mut self,
        name: String,
        entries: &[Entry],
        source: &mut impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let blocks_of = |entry: &Entry| entry.bytes().div_ceil(self.block_bytes);
        let block_count: usize = entries.iter().map(blocks_of).sum();
        let data_bytes: usize = entries.iter().map(Entry::bytes).sum();
        let header = encode_header(entries, block_count)?;
        let file_bytes = (header.len() + data_bytes + CHECKSUM_BYTES * block_count) as u64;

        let mut file = WriteBehind::create(self.folder.join(&name), file_bytes, self.budget)?;
        let mut checksums = Vec::with_capacity(CHECKSUM_BYTES * block_count);
        file.write(&header)?;
        for entry in entries {
            let dtype = entry.tensor.dtype;
            let values_per_block = self.block_bytes / dtype.size();
            // Both lengths are powers of two, so no block straddles two windows.
            let window_len = self.budget.window_len().max(values_per_block);
            for window in entry.region().windows(window_len) {
                let values = sized(&mut self.values, window.len());
                source(entry.name, &window, values)?;
                for block in values.chunks(values_per_block) {
                    let block = dtype.encode(block, &mut self.encoded);
                    checksums.extend(block_checksum(block));
                    file.write(block)?;
                }
            }
        }
        file.write(&checksums)?;
        let buffered_bytes = file.finish()?;

        let memory = buffered_bytes
            + size_of_val(self.values.as_slice())
            + self.encoded.capacity()
            + header.len()
            + checksums.len();
        self.written.peak_memory = self.written.peak_memory.max(memory as u64);
        self.written.files.push(FileRecord {
            name,
            writer: self.writer,
            bytes: file_bytes,
            digest: file_digest(&header, &checksums),
        });
        Ok(())
    }
}

/// The header of a file with these entries, and after them the table of block checksums.
fn encode_header(entries: &[Entry], block_count: usize) -> Result<Vec<u8>, Error> {
    let items = entries.iter().map(|entry| HeaderItem {
        name: entry.key(),
        dtype: entry.tensor.dtype.in_header(),
        shape: entry.shape(),
    });
    let checksums = HeaderItem {
        name: CHECKSUMS.to_owned(),
        dtype: safetensors::Dtype::U8,
        shape: vec![block_count, CHECKSUM_BYTES],
    };
    Header::encode(items.chain([checksums]))
}

/// Groups consecutive items into files of at most `limit` bytes. A larger item gets a file to
/// itself.
pub(crate) fn group_into_files<T>(
    items: impl Iterator<Item = T>,
    bytes_of: impl Fn(&T) -> usize,
    limit: u64,
) -> Vec<Vec<T>> {
    let mut files: Vec<Vec<T>> = Vec::new();
    let mut last_file_bytes = 0;
    for item in items {
        let item_bytes = bytes_of(&item) as u64;
        match files.last_mut() {
            Some(last_file) if last_file_bytes + item_bytes <= limit => {
                last_file.push(item);
                last_file_bytes += item_bytes;
            }
            _ => {
                files.push(vec![item]);
                last_file_bytes = item_bytes;
            }
        }
    }
    files
}
