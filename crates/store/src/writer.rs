//! Streams one writer's pieces into safetensors files.

use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use crate::file::FileWriter;
use crate::header::Header;
use crate::manifest::hex_checksum;
use crate::shard_file::CHECKSUMS;
use crate::{Budget, Error, FileRecord, Manifest, Region, TensorRecord};

/// A file stays under 4 GiB, with room for its header and checksums.
const DATA_PER_FILE: u64 = (4 << 30) - (128 << 20);

struct Entry<'a> {
    name: &'a str,
    tensor: &'a TensorRecord,
    part: usize,
    region: Region,
}

impl Entry<'_> {
    fn bytes(&self) -> usize {
        self.region.len() * self.tensor.dtype.size()
    }
}

/// Writes and syncs the pieces that the manifest's rules give to `writer`, and returns the files for the manifest.
///
/// `source` fills a buffer with a small region of the named tensor; nothing larger is ever held.
pub fn write_shard<E: From<Error>>(
    folder: &Path,
    manifest: &Manifest,
    writer: usize,
    budget: Budget,
    source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<Vec<FileRecord>, E> {
    write_files(folder, manifest, writer, budget, DATA_PER_FILE, source)
}

pub(crate) fn write_files<E: From<Error>>(
    folder: &Path,
    manifest: &Manifest,
    writer: usize,
    budget: Budget,
    data_per_file: u64,
    mut source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<Vec<FileRecord>, E> {
    manifest.check().map_err(Error::Request)?;
    let (mut values, mut scratch, mut records) = (Vec::new(), Vec::new(), Vec::new());
    for (index, entries) in plan_files(manifest, writer, data_per_file).iter().enumerate() {
        let blocks: usize = entries.iter().map(|entry| entry.bytes().div_ceil(manifest.block_bytes)).sum();
        let described = entries.iter().map(|entry| {
            let (name, shape) = entry.tensor.entry(entry.name, entry.part, &entry.region.window());
            (name, entry.tensor.dtype.in_header(), shape)
        });
        let header =
            Header::encode(described.chain([(CHECKSUMS.to_owned(), safetensors::Dtype::U8, vec![blocks, 8])]))?;

        let name = format!("shard-{writer:05}-{index:03}.safetensors");
        let mut file = FileWriter::create(folder.join(&name), budget)?;
        file.write(&header)?;
        let mut checksums = Vec::with_capacity(8 * blocks);
        for entry in entries {
            for block in windows(&entry.region, manifest.block_bytes / entry.tensor.dtype.size()) {
                values.resize(block.len(), 0.0);
                source(entry.name, &block, &mut values)?;
                let bytes = entry.tensor.dtype.encode(&values, &mut scratch);
                checksums.extend(xxh3_64(bytes).to_le_bytes());
                file.write(bytes)?;
            }
        }
        file.write(&checksums)?;
        file.sync()?;
        let summary = [header, checksums].concat();
        let bytes = (summary.len() + entries.iter().map(Entry::bytes).sum::<usize>()) as u64;
        records.push(FileRecord { name, writer, bytes, digest: hex_checksum(&summary) });
    }
    Ok(records)
}

fn windows(region: &Region, len: usize) -> impl Iterator<Item = Region> {
    (0..region.len()).step_by(len).map(move |start| region.narrow(start..region.len().min(start + len)))
}

fn plan_files(manifest: &Manifest, writer: usize, data_per_file: u64) -> Vec<Vec<Entry<'_>>> {
    let (mut files, mut used) = (Vec::<Vec<Entry>>::new(), 0);
    for (name, tensor) in &manifest.tensors {
        for (part, piece) in tensor.split.pieces_of(&tensor.shape, writer) {
            for region in windows(&piece, manifest.entry_values) {
                let entry = Entry { name, tensor, part, region };
                used += entry.bytes() as u64;
                match files.last_mut() {
                    Some(file) if used <= data_per_file => file.push(entry),
                    _ => {
                        used = entry.bytes() as u64;
                        files.push(vec![entry]);
                    }
                }
            }
        }
    }
    files
}
