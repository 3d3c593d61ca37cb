//! Reads a hostile checkpoint in every way. Shared by the fuzzer and by `ashloom-store`'s property test.

use std::io::{ErrorKind, Result};
use std::path::Path;
use std::sync::Arc;

use ashloom_store::storage::{Buffer, Kind, ObjectStore, Sink, Source, Storage};
use ashloom_store::{Budget, Checkpoint, Location, MANIFEST, Published, Region};
use xxhash_rust::xxh3::xxh3_64;

/// A manifest, and one content for every other name.
struct Files([Vec<u8>; 2]);

struct File(Vec<u8>);

impl Source for File {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }
    fn read_at(&self, offset: u64, buffer: &mut Buffer) -> Result<()> {
        let len = buffer.len();
        buffer.copy_from_slice(&self.0[offset as usize..][..len]);
        Ok(())
    }
}

impl Storage for Files {
    fn open(&self, path: &Path) -> Result<Box<dyn Source>> {
        assert_eq!(
            path.parent(),
            Some(Path::new("folder")),
            "a file outside the folder was opened"
        );
        let bytes = if path.ends_with("note.txt") {
            b"hello".to_vec()
        } else {
            self.0[usize::from(!path.ends_with(MANIFEST))].clone()
        };
        Ok(Box::new(File(bytes)))
    }
    fn create(&self, _: &Path, _: u64) -> Result<Box<dyn Sink>> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }
    fn list(&self, _: &Path) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
    fn remove(&self, _: &Path) -> Result<()> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }
    fn kind(&self) -> Kind<'_> {
        Kind::ObjectStore(self)
    }
}

impl ObjectStore for Files {
    fn least_part(&self) -> usize {
        1
    }
    fn put_new(&self, path: &Path, _: &[u8]) -> Result<()> {
        self.remove(path)
    }
    fn copy(&self, path: &Path, _: &Path) -> Result<()> {
        self.remove(path)
    }
}

/// Writes a checksum over the 16 characters after the first `key`.
fn stamp(text: &mut [u8], key: &[u8], checksum: u64) {
    let start = text
        .windows(key.len())
        .position(|window| window == key)
        .map_or(usize::MAX, |at| at + key.len());
    if let Some(digits) = text.get_mut(start..start.saturating_add(16)) {
        digits.copy_from_slice(format!("{checksum:016x}").as_bytes());
    }
}

/// [`exercise`] for a manifest on one line, followed by the bytes of every file that it names.
pub fn exercise_joined(input: &[u8]) -> bool {
    let line_end = input.iter().position(|&byte| byte == b'\n');
    let (manifest, shard) = input.split_at(line_end.map_or(0, |end| end + 1));
    exercise(manifest, shard)
}

/// Mends the checksums that would stop nearly every input, reads all that it can, and returns whether it verified.
pub fn exercise(manifest: &[u8], shard: &[u8]) -> bool {
    let mut manifest = manifest.to_vec();
    let header_end = shard.first_chunk().map_or(0, |len| {
        u64::from_le_bytes(*len)
            .saturating_add(8)
            .min(shard.len() as u64)
    });
    // The seeds have four blocks, so their checksums are the last 32 bytes.
    stamp(
        &mut manifest,
        b"\"digest\":\"",
        xxh3_64(
            &[
                &shard[..header_end as usize],
                &shard[shard.len().saturating_sub(32)..],
            ]
            .concat(),
        ),
    );
    stamp(&mut manifest, b"\"checksum\":\"", 0);
    let checksum = xxh3_64(&manifest);
    stamp(&mut manifest, b"\"checksum\":\"", checksum);

    let folder = Location::new(Arc::new(Files([manifest, shard.to_vec()])), "folder");
    let budget = Budget::default();
    let ends = |shape: &[usize]| {
        let whole = Region::whole(shape);
        [
            whole.narrow(0..whole.len().min(64)),
            whole.narrow(whole.len().saturating_sub(5)..whole.len()),
        ]
    };
    if let Ok(mut published) = Published::open(folder.clone(), budget) {
        let tensors: Vec<_> = published
            .tensors()
            .map(|(name, shape)| (name.to_owned(), ends(shape)))
            .collect();
        for (name, region) in tensors
            .iter()
            .flat_map(|(name, regions)| regions.iter().map(move |region| (name, region)))
        {
            let _ = published.read(name, region, &mut vec![0.0; region.len()]);
        }
    }
    let Ok(mut checkpoint) = Checkpoint::open(folder, budget) else {
        return false;
    };
    let mut is_readable = true;
    for (name, tensor) in checkpoint.manifest().tensors.clone() {
        for region in ends(&tensor.shape) {
            is_readable &= checkpoint
                .read(&name, &region, &mut vec![0.0; region.len()])
                .is_ok();
        }
    }
    let is_verified = checkpoint.verify(|_| ()).is_ok();
    assert!(
        is_readable || !is_verified,
        "a checkpoint verified but cannot be read"
    );
    is_verified
}
