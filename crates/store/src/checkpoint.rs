//! Lazy reading of a checkpoint.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::manifest::hex_checksum;
use crate::shard_file::{ShardFile, StoredEntry};
use crate::{Budget, Error, MANIFEST, Manifest, Region, Result, TensorRecord};

/// A checkpoint, opened by its manifest alone. Files are opened, and blocks verified, as reads reach them.
pub struct Checkpoint {
    manifest: Manifest,
    files: OpenFiles,
}

/// The most recently used files, newest last.
struct OpenFiles {
    folder: PathBuf,
    budget: Budget,
    by_writer: HashMap<usize, Vec<usize>>,
    open: Vec<(usize, ShardFile)>,
}

impl Checkpoint {
    /// Reads and checks the manifest in `folder`.
    pub fn open(folder: impl AsRef<Path>, budget: Budget) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        let manifest = Manifest::read(&folder)?;
        let mut by_writer = HashMap::<_, Vec<_>>::new();
        for (index, file) in manifest.files.iter().enumerate() {
            by_writer.entry(file.writer).or_default().push(index);
        }
        Ok(Self { manifest, files: OpenFiles { folder, budget, by_writer, open: Vec::new() } })
    }

    /// The checkpoint's folder.
    pub fn folder(&self) -> &Path {
        &self.files.folder
    }

    /// What the checkpoint holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// A small file stored with [`Manifest::attach`], if there is one of that name.
    pub fn attachment(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(checksum) = self.manifest.attachments.get(name) else { return Ok(None) };
        let path = &self.folder().join(name);
        match fs::read(path) {
            Ok(bytes) if hex_checksum(&bytes) == *checksum => Ok(Some(bytes)),
            Ok(_) => Err(Error::damaged(path, "its checksum does not match")),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::damaged(path, "it is missing")),
            Err(error) => Err(Error::io("read", path)(error)),
        }
    }

    /// Fills `out` with a region of the tensor `name`, whichever way it was cut for writing.
    pub fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let missing = || Error::Request(format!("{} has no tensor `{name}`", self.files.folder.display()));
        let tensor = self.manifest.tensors.get(name).ok_or_else(missing)?;
        region.check(name, &tensor.shape, out.len())?;
        if region.is_empty() {
            return Ok(());
        }
        for part in tensor.split.parts_of(&tensor.shape, region) {
            let source = tensor.split.part(&tensor.shape, part);
            for run in region.runs_in(source.ranges()) {
                let (mut at, mut out) = (run.source, &mut out[run.target..][..run.len]);
                while !out.is_empty() {
                    let (writer, share) = tensor.split.share_at(part, source.len(), at);
                    let start = at - (at - share.start) % self.manifest.entry_values;
                    let range = start..share.end.min(start + self.manifest.entry_values);
                    let (key, _) = tensor.entry(name, part, &range);
                    let (file, entry) = self.files.find(&self.manifest, writer, &key, tensor, range.len())?;
                    let (now, rest) = out.split_at_mut(out.len().min(range.end - at));
                    file.read(entry, at - range.start, now)?;
                    (at, out) = (at + now.len(), rest);
                }
            }
        }
        Ok(())
    }
}

impl OpenFiles {
    const MOST_OPEN: usize = 16;

    fn find(
        &mut self,
        manifest: &Manifest,
        writer: usize,
        key: &str,
        tensor: &TensorRecord,
        len: usize,
    ) -> Result<(&mut ShardFile, StoredEntry)> {
        let written = self.by_writer.get(&writer).map_or(&[][..], Vec::as_slice);
        // The file in use comes first: switching away from it gives up its cached block.
        let current = self.open.last().map(|(index, _)| *index).filter(|index| written.contains(index));
        let candidates: Vec<usize> = current.into_iter().chain(written.iter().copied()).collect();
        for index in candidates {
            let entry = self.switch_to(manifest, index)?.entry(key);
            if let Some(entry) = entry.filter(|entry| (entry.dtype, entry.len) == (tensor.dtype, len)) {
                return Ok((self.switch_to(manifest, index)?, entry));
            }
        }
        Err(Error::damaged(&self.folder.join(MANIFEST), format!("no file of writer {writer} holds `{key}`")))
    }

    fn switch_to(&mut self, manifest: &Manifest, index: usize) -> Result<&mut ShardFile> {
        if let Some((_, previous)) = self.open.last_mut().filter(|(previous, _)| *previous != index) {
            previous.release();
        }
        let file = match self.open.iter().rposition(|(open, _)| *open == index) {
            Some(position) => self.open.remove(position).1,
            None => ShardFile::open(&self.folder, &manifest.files[index], manifest.block_bytes, self.budget)?,
        };
        if self.open.len() == Self::MOST_OPEN {
            self.open.remove(0);
        }
        Ok(&mut self.open.push_mut((index, file)).1)
    }
}
