//! Lazy reading of a checkpoint.

use std::collections::BTreeMap;

use crate::manifest::hex_checksum;
use crate::shard_file::{ShardFile, StoredEntry};
use crate::stream::Buffers;
use crate::writer::{entries_of, sized};
use crate::{Budget, Error, Location, MANIFEST, Manifest, Region, Result, TensorRecord};

/// A checkpoint, opened by its manifest alone. Files are opened, and blocks verified, as reads reach them.
pub struct Checkpoint {
    manifest: Manifest,
    files: OpenFiles,
}

struct OpenFiles {
    folder: Location,
    buffers: Buffers,
    by_writer: BTreeMap<usize, Vec<usize>>,
    /// The most recently used, newest last. Only that one has buffers.
    open: Vec<(usize, ShardFile)>,
}

impl Checkpoint {
    /// Reads and checks the manifest in `folder`.
    pub fn open(folder: impl Into<Location>, budget: Budget) -> Result<Self> {
        let folder = folder.into();
        let manifest = Manifest::read(&folder)?;
        let mut by_writer = BTreeMap::<_, Vec<_>>::new();
        for (index, file) in manifest.files.iter().enumerate() {
            by_writer.entry(file.writer).or_default().push(index);
        }
        Ok(Self {
            manifest,
            files: OpenFiles {
                folder,
                buffers: Buffers::new(budget),
                by_writer,
                open: Vec::new(),
            },
        })
    }

    /// The checkpoint's folder.
    pub fn folder(&self) -> &Location {
        &self.files.folder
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
        let file = self.folder().join(&attachment.file);
        match file.read(attachment.bytes.min(1 << 30))? {
            bytes if hex_checksum(&bytes) == attachment.checksum => Ok(Some(bytes)),
            _ => Err(Error::damaged(
                &file.describe(),
                "its checksum does not match",
            )),
        }
    }

    /// Fills `out` with a region of the tensor `name`, whichever way it was cut for writing.
    pub fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let missing = || Error::Request(format!("{} has no tensor `{name}`", self.files.folder));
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
                    let (file, entry) =
                        self.files
                            .find(&self.manifest, writer, &key, tensor, range.len())?;
                    let (now, rest) = out.split_at_mut(out.len().min(range.end - at));
                    file.read(entry, at - range.start, now)?;
                    (at, out) = (at + now.len(), rest);
                }
            }
        }
        Ok(())
    }

    /// Reads everything, checking every checksum and that no piece is missing. `on_progress` is told the bytes of
    /// tensors done so far.
    pub fn verify(&mut self, mut on_progress: impl FnMut(u64)) -> Result<()> {
        let (manifest, files) = (&self.manifest, &mut self.files);
        (0..manifest.files.len())
            .try_for_each(|index| files.switch_to(manifest, index).map(drop))?;
        let (mut values, mut done, window) =
            (Vec::new(), 0, files.buffers.chunk() / size_of::<f32>());
        for writer in files.by_writer.keys().copied().collect::<Vec<_>>() {
            for expected in entries_of(manifest, writer) {
                let (key, _) =
                    expected
                        .tensor
                        .entry(expected.name, expected.part, &expected.region.window());
                let (file, entry) = files.find(
                    manifest,
                    writer,
                    &key,
                    expected.tensor,
                    expected.region.len(),
                )?;
                for start in (0..entry.len).step_by(window) {
                    let values = sized(&mut values, window.min(entry.len - start));
                    file.read(entry, start, values)?;
                    done += (values.len() * entry.dtype.size()) as u64;
                    on_progress(done);
                }
            }
        }
        if done != manifest.tensor_bytes() {
            return Err(Error::damaged(
                &files.folder.join(MANIFEST).describe(),
                "it lists no file for some writers",
            ));
        }
        manifest
            .attachment_names()
            .try_for_each(|name| self.attachment(name).map(drop))
    }
}

impl OpenFiles {
    const MOST_OPEN: usize = 64;

    fn find(
        &mut self,
        manifest: &Manifest,
        writer: usize,
        key: &str,
        tensor: &TensorRecord,
        len: usize,
    ) -> Result<(&mut ShardFile, StoredEntry)> {
        let written = self.by_writer.get(&writer).map_or(&[][..], Vec::as_slice);
        // The file in use comes first: switching away from it gives up its buffers.
        let current = self
            .open
            .last()
            .map(|(index, _)| *index)
            .filter(|index| written.contains(index));
        let candidates: Vec<usize> = current.into_iter().chain(written.iter().copied()).collect();
        for index in candidates {
            let entry = self.switch_to(manifest, index)?.entry(key);
            if let Some(entry) =
                entry.filter(|entry| (entry.dtype, entry.len) == (tensor.dtype, len))
            {
                return Ok((self.switch_to(manifest, index)?, entry));
            }
        }
        Err(Error::damaged(
            &self.folder.join(MANIFEST).describe(),
            format!("no file of writer {writer} holds `{key}`"),
        ))
    }

    fn switch_to(&mut self, manifest: &Manifest, index: usize) -> Result<&mut ShardFile> {
        if let Some((_, previous)) = self
            .open
            .last_mut()
            .filter(|(previous, _)| *previous != index)
        {
            previous.release();
        }
        let file = match self.open.iter().rposition(|(open, _)| *open == index) {
            Some(position) => self.open.remove(position).1,
            None => {
                // Headers count against the budget too.
                let table_bytes = |open: &[(usize, ShardFile)]| {
                    open.iter()
                        .map(|(_, file)| file.table_bytes())
                        .sum::<usize>()
                };
                while self.open.len() >= Self::MOST_OPEN
                    || table_bytes(&self.open) > self.buffers.chunk()
                {
                    self.open.remove(0);
                }
                ShardFile::open(
                    &self.folder,
                    &manifest.files[index],
                    manifest.block_bytes,
                    &self.buffers,
                )?
            }
        };
        Ok(&mut self.open.push_mut((index, file)).1)
    }
}
