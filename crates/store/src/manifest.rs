//! The one file that says what a checkpoint holds. Its size grows with tensors and files, never with pieces.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::location::{is_plain_name, unique_tag};
use crate::{Dtype, Error, Location, Region, Result, SplitRule};

/// The manifest's file name. A folder without it is not a checkpoint.
pub const MANIFEST: &str = "manifest.json";

const FORMAT: &str = "ashloom-checkpoint";
const VERSION: u64 = 1;
/// What stands in the place of the manifest's own checksum while that is computed.
const BLANK_CHECKSUM: &str = "0000000000000000";
const LARGEST_MANIFEST: u64 = 256 << 20;

/// What a checkpoint holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Manifest {
    /// First, so that it is the first occurrence of its text in the file.
    checksum: String,
    format: String,
    version: u64,
    /// Bytes of an entry that one checksum covers.
    pub(crate) block_bytes: usize,
    /// The most values in one entry of a file; a longer piece continues in further entries.
    pub(crate) entry_values: usize,
    /// Whatever else the writer needs to resume.
    pub metadata: BTreeMap<String, serde_json::Value>,
    /// The logical tensors, by name.
    pub tensors: BTreeMap<String, TensorRecord>,
    /// The files that [`write_shard`](crate::write_shard) returned to all writers.
    pub files: Vec<FileRecord>,
    /// The small files beside the tensors, by name.
    pub(crate) attachments: BTreeMap<String, Attachment>,
}

/// One logical tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TensorRecord {
    /// How its values are stored.
    pub dtype: Dtype,
    /// Its whole shape.
    pub shape: Vec<usize>,
    /// How it was cut for writing.
    pub split: SplitRule,
}

/// One safetensors file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FileRecord {
    /// Its name within the checkpoint's folder.
    pub name: String,
    /// Who wrote it.
    pub writer: usize,
    /// Its length.
    pub bytes: u64,
    /// The checksum of its header and its table of block checksums.
    pub(crate) digest: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Attachment {
    pub file: String,
    pub bytes: u64,
    pub checksum: String,
}

pub(crate) fn hex_checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

impl TensorRecord {
    /// Describes a tensor.
    pub fn new(dtype: Dtype, shape: Vec<usize>, split: SplitRule) -> Self {
        Self {
            dtype,
            shape,
            split,
        }
    }

    /// The bytes of all its values.
    pub fn bytes(&self) -> u64 {
        self.shape
            .iter()
            .fold(self.dtype.size() as u64, |bytes, &len| {
                bytes.saturating_mul(len as u64)
            })
    }

    /// The regions that `writer` writes.
    pub fn pieces_of(&self, writer: usize) -> impl Iterator<Item = Region> {
        self.split
            .pieces_of(&self.shape, writer)
            .map(|(_, region)| region)
    }

    /// The name and shape, within a file, of the entry that holds the values `range` of `part`.
    pub(crate) fn entry(
        &self,
        name: &str,
        part: usize,
        range: &Range<usize>,
    ) -> (String, Vec<usize>) {
        if self.split.is_whole() && range.len() == self.shape.iter().product::<usize>() {
            (name.to_owned(), self.shape.clone())
        } else {
            (format!("{name}@{part}:{}", range.start), vec![range.len()])
        }
    }
}

impl Default for Manifest {
    fn default() -> Self {
        Self {
            checksum: BLANK_CHECKSUM.into(),
            format: FORMAT.into(),
            version: VERSION,
            block_bytes: 256 << 10,
            entry_values: 1 << 28,
            metadata: BTreeMap::new(),
            tensors: BTreeMap::new(),
            files: Vec::new(),
            attachments: BTreeMap::new(),
        }
    }
}

impl Manifest {
    /// The version of the format.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The bytes of all tensors.
    pub fn tensor_bytes(&self) -> u64 {
        self.tensors
            .values()
            .map(TensorRecord::bytes)
            .fold(0, u64::saturating_add)
    }

    /// The names of the files stored with [`Manifest::attach`].
    pub fn attachment_names(&self) -> impl Iterator<Item = &str> {
        self.attachments.keys().map(String::as_str)
    }

    /// Writes a small file, such as a tokenizer, into the checkpoint's folder and records its checksum.
    pub fn attach(&mut self, folder: &Location, name: &str, bytes: &[u8]) -> Result<()> {
        if !is_plain_name(name) || name.starts_with(MANIFEST) {
            return Err(Error::Request(format!(
                "`{name}` cannot be the name of a file in a checkpoint"
            )));
        }
        let file = if folder.is_in_object_store() {
            format!("{}-{name}", unique_tag())
        } else {
            name.to_owned()
        };
        folder
            .create_folder()
            .and_then(|()| folder.join(&file).write_new(bytes))?;
        self.attachments.insert(
            name.to_owned(),
            Attachment {
                file,
                bytes: bytes.len() as u64,
                checksum: hex_checksum(bytes),
            },
        );
        Ok(())
    }

    /// Writes the manifest, atomically, which makes `folder` a checkpoint. Call it after every writer has finished.
    ///
    /// It never replaces another manifest.
    pub fn commit(mut self, folder: &Location) -> Result<()> {
        self.check()
            .map_err(|reason| Error::Request(format!("cannot commit {folder}: {reason}")))?;
        self.checksum = BLANK_CHECKSUM.into();
        let blank =
            serde_json::to_string(&self).map_err(|error| Error::Request(error.to_string()))? + "\n";
        folder.join(MANIFEST).commit(
            blank
                .replacen(BLANK_CHECKSUM, &hex_checksum(blank.as_bytes()), 1)
                .as_bytes(),
        )
    }

    pub(crate) fn read(folder: &Location) -> Result<Self> {
        #[derive(Deserialize)]
        struct Preamble {
            checksum: String,
            format: String,
            version: u64,
        }

        let file = folder.join(MANIFEST);
        let path = &file.describe();
        let invalid = |error: &dyn std::error::Error| {
            Error::damaged(path, format!("it is not a manifest ({error})"))
        };
        let text =
            String::from_utf8(file.read(LARGEST_MANIFEST)?).map_err(|error| invalid(&error))?;
        let Preamble {
            checksum,
            format,
            version,
        } = serde_json::from_str(&text).map_err(|error| invalid(&error))?;
        // Before the checksum, which a later version may compute differently.
        if format == FORMAT && version > VERSION {
            let reason = format!(
                "its format is version {version}, and this release reads up to {VERSION}; upgrade Ashloom"
            );
            return Err(Error::unsupported(path, reason));
        }
        if hex_checksum(text.replacen(&checksum, BLANK_CHECKSUM, 1).as_bytes()) != checksum {
            return Err(Error::damaged(path, "its checksum does not match"));
        }
        let manifest: Self = serde_json::from_str(&text).map_err(|error| invalid(&error))?;
        manifest
            .check()
            .map_err(|reason| Error::damaged(path, reason))?;
        Ok(manifest)
    }

    /// Checks all that is later used to allocate, index or open. Rules cannot express an overlap or a gap.
    fn check(&self) -> Result<(), String> {
        self.check_tensors()?;
        let mut seen = BTreeSet::new();
        for name in self
            .files
            .iter()
            .map(|file| &file.name)
            .chain(self.attachments.values().map(|attachment| &attachment.file))
        {
            if !seen.insert(name) {
                return Err(format!("it lists the file `{name}` twice"));
            }
        }
        if let Some(name) = seen
            .into_iter()
            .chain(self.attachments.keys())
            .find(|name| !is_plain_name(name))
        {
            return Err(format!(
                "the file name `{name}` leaves the checkpoint's folder"
            ));
        }
        let (needed, stored) = (
            self.tensor_bytes(),
            self.files
                .iter()
                .map(|file| file.bytes)
                .fold(0, u64::saturating_add),
        );
        if needed > stored {
            return Err(format!(
                "its tensors have {needed} bytes, and the files of its writers only {stored}"
            ));
        }
        Ok(())
    }

    pub(crate) fn check_tensors(&self) -> Result<(), String> {
        let blocks_fit =
            self.block_bytes.is_power_of_two() && (16..=1 << 20).contains(&self.block_bytes);
        if self.format != FORMAT
            || self.version == 0
            || !blocks_fit
            || !(1..=1 << 28).contains(&self.entry_values)
        {
            return Err("its format, block size or entry size is unknown".into());
        }
        for (
            name,
            TensorRecord {
                dtype,
                shape,
                split,
            },
        ) in &self.tensors
        {
            let bytes = shape
                .iter()
                .try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len.max(1)));
            if bytes.is_none_or(|bytes| bytes > isize::MAX as usize)
                || shape.len() > 16
                || !split.fits(shape)
            {
                return Err(format!(
                    "`{name}` of shape {shape:?} cannot be cut by {split:?}"
                ));
            }
            if name.is_empty() || name.contains('@') || name.starts_with("__") {
                return Err(format!(
                    "`{name}` cannot name a tensor: it must not be empty, hold `@` or start with `__`"
                ));
            }
        }
        Ok(())
    }
}
