//! Streams one writer's pieces into safetensors files.

use xxhash_rust::xxh3::xxh3_64;

use crate::header::Header;
use crate::location::unique_tag;
use crate::manifest::hex_checksum;
use crate::shard_file::CHECKSUMS;
use crate::stream::WriteBehind;
use crate::{Budget, Error, FileRecord, Location, Manifest, Region, TensorRecord};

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

/// Part of a piece, stored as one tensor of a file.
pub(crate) struct Entry<'a> {
    pub name: &'a str,
    pub tensor: &'a TensorRecord,
    pub part: usize,
    pub region: Region,
}

impl Entry<'_> {
    fn bytes(&self) -> usize {
        self.region.len() * self.tensor.dtype.size()
    }
}

/// Writes and syncs the pieces that the manifest's rules give to `writer`, creating `folder` if need be.
///
/// `source` fills a buffer with a small region of the named tensor; nothing larger is ever held. It is asked for
/// tensors in the order of their names, and for each one's values in order.
pub fn write_shard<E: From<Error>>(
    folder: &Location,
    manifest: &Manifest,
    writer: usize,
    budget: Budget,
    source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<Written, E> {
    write_files(folder, manifest, writer, budget, DATA_PER_FILE, source)
}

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
    if folder.join(crate::MANIFEST).is_file()? && !folder.is_in_object_store() {
        return Err(Error::Exists(folder.describe()).into());
    }
    // An object store would let a writer from an earlier attempt replace a file of the same name.
    let tag = if folder.is_in_object_store() {
        format!("-{}", unique_tag())
    } else {
        String::new()
    };
    let (mut values, mut scratch, mut written) = (Vec::new(), Vec::new(), Written::default());
    let files = in_files(entries_of(manifest, writer), Entry::bytes, data_per_file);
    for (index, entries) in files.iter().enumerate() {
        let blocks: usize = entries
            .iter()
            .map(|entry| entry.bytes().div_ceil(manifest.block_bytes))
            .sum();
        let described = entries.iter().map(|entry| {
            let (name, shape) = entry
                .tensor
                .entry(entry.name, entry.part, &entry.region.window());
            (name, entry.tensor.dtype.in_header(), shape)
        });
        let header = Header::encode(described.chain([(
            CHECKSUMS.to_owned(),
            safetensors::Dtype::U8,
            vec![blocks, 8],
        )]))?;

        let name = format!("shard-{writer:05}-{index:03}{tag}.safetensors");
        let bytes =
            (header.len() + entries.iter().map(Entry::bytes).sum::<usize>() + 8 * blocks) as u64;
        let (mut file, mut checksums) = (
            WriteBehind::create(folder.join(&name), bytes, budget)?,
            Vec::with_capacity(8 * blocks),
        );
        file.write(&header)?;
        for entry in entries {
            let per_block = manifest.block_bytes / entry.tensor.dtype.size();
            for window in entry
                .region
                .windows((budget.chunk() / size_of::<f32>()).max(per_block))
            {
                source(entry.name, &window, sized(&mut values, window.len()))?;
                for block in values[..window.len()].chunks(per_block) {
                    let block = entry.tensor.dtype.encode(block, &mut scratch);
                    checksums.extend(xxh3_64(block).to_le_bytes());
                    file.write(block)?;
                }
            }
        }
        file.write(&checksums)?;
        let memory = file.finish()?
            + size_of_val(values.as_slice())
            + scratch.capacity()
            + header.len()
            + checksums.len();
        written.peak_memory = written.peak_memory.max(memory as u64);
        written.files.push(FileRecord {
            name,
            writer,
            bytes,
            digest: hex_checksum(&[header, checksums].concat()),
        });
    }
    Ok(written)
}

/// The first `len` values of a buffer that grows by powers of two, and so seldom.
pub(crate) fn sized(values: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if values.len() < len {
        *values = Vec::new();
        *values = vec![0.0; len.next_power_of_two()];
    }
    &mut values[..len]
}

pub(crate) fn entries_of(manifest: &Manifest, writer: usize) -> impl Iterator<Item = Entry<'_>> {
    manifest.tensors.iter().flat_map(move |(name, tensor)| {
        tensor
            .split
            .pieces_of(&tensor.shape, writer)
            .flat_map(move |(part, piece)| {
                piece
                    .windows(manifest.entry_values)
                    .map(move |region| Entry {
                        name,
                        tensor,
                        part,
                        region,
                    })
            })
    })
}

/// Groups consecutive items into files of at most `limit` bytes. A larger item gets a file to itself.
pub(crate) fn in_files<T>(
    items: impl Iterator<Item = T>,
    bytes_of: impl Fn(&T) -> usize,
    limit: u64,
) -> Vec<Vec<T>> {
    let (mut files, mut used) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        used += bytes_of(&item) as u64;
        match files.last_mut() {
            Some(file) if used <= limit => file.push(item),
            _ => {
                used = bytes_of(&item) as u64;
                files.push(vec![item]);
            }
        }
    }
    files
}
