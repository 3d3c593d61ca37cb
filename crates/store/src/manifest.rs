//! The one file that says what a checkpoint holds. Its size grows with tensors and files, never with pieces.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::file::is_plain_name;
use crate::{Dtype, Error, Result, SplitRule, write_atomically};

/// The manifest's file name. A folder without it is not a checkpoint.
pub const MANIFEST: &str = "manifest.json";

const FORMAT: &str = "ashloom-checkpoint";
const VERSION: u64 = 1;
/// What stands in the place of the manifest's own checksum while that is computed.
const BLANK_CHECKSUM: &str = "0000000000000000";
const LARGEST_MANIFEST: u64 = 1 << 30;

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
    /// The checksum of each small file beside the tensors, by name.
    pub(crate) attachments: BTreeMap<String, String>,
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

pub(crate) fn hex_checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

impl TensorRecord {
    /// Describes a tensor.
    pub fn new(dtype: Dtype, shape: Vec<usize>, split: SplitRule) -> Self {
        Self { dtype, shape, split }
    }

    /// The name and shape, within a file, of the entry that holds the values `range` of `part`.
    pub(crate) fn entry(&self, name: &str, part: usize, range: &Range<usize>) -> (String, Vec<usize>) {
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
    /// Writes a small file, such as a tokenizer, into the checkpoint's folder and records its checksum.
    pub fn attach(&mut self, folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
        if !is_plain_name(name) || name == MANIFEST {
            return Err(Error::Request(format!("`{name}` cannot be the name of a file in a checkpoint")));
        }
        write_atomically(&folder.join(name), bytes)?;
        self.attachments.insert(name.to_owned(), hex_checksum(bytes));
        Ok(())
    }

    /// Writes the manifest, atomically, which makes `folder` a checkpoint. Call it after every writer has finished.
    pub fn commit(mut self, folder: &Path) -> Result<()> {
        self.check().map_err(Error::Request)?;
        self.checksum = BLANK_CHECKSUM.into();
        let blank = serde_json::to_string(&self).map_err(|error| Error::Request(error.to_string()))? + "\n";
        let text = blank.replacen(BLANK_CHECKSUM, &hex_checksum(blank.as_bytes()), 1);
        write_atomically(&folder.join(MANIFEST), text.as_bytes())
    }

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Preamble {
            checksum: String,
            format: String,
            version: u64,
        }

        let path = &folder.join(MANIFEST);
        match fs::metadata(path) {
            Ok(file) if file.len() > LARGEST_MANIFEST => return Err(Error::damaged(path, "it is larger than 1 GiB")),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(Error::damaged(path, "it is missing"));
            }
            _ => {}
        }
        let invalid = |error: &dyn std::error::Error| Error::damaged(path, format!("it is not a manifest ({error})"));
        let text =
            String::from_utf8(fs::read(path).map_err(Error::io("read", path))?).map_err(|error| invalid(&error))?;
        let Preamble { checksum, format, version } = serde_json::from_str(&text).map_err(|error| invalid(&error))?;
        // Before the checksum, which a later version may compute differently.
        if format == FORMAT && version > VERSION {
            let reason =
                format!("its format is version {version}, and this release reads up to {VERSION}; upgrade Ashloom");
            return Err(Error::unsupported(path, reason));
        }
        if hex_checksum(text.replacen(&checksum, BLANK_CHECKSUM, 1).as_bytes()) != checksum {
            return Err(Error::damaged(path, "its checksum does not match"));
        }
        let manifest: Self = serde_json::from_str(&text).map_err(|error| invalid(&error))?;
        manifest.check().map_err(|reason| Error::damaged(path, reason))?;
        Ok(manifest)
    }

    /// Checks all that is later used to allocate, index or open.
    pub(crate) fn check(&self) -> Result<(), String> {
        let blocks_fit = self.block_bytes.is_power_of_two() && (16..=1 << 24).contains(&self.block_bytes);
        if !blocks_fit || !(1..=1 << 28).contains(&self.entry_values) {
            return Err("its block or entry size is impossible".into());
        }
        let mut names = self.files.iter().map(|file| &file.name).chain(self.attachments.keys());
        if let Some(name) = names.find(|name| !is_plain_name(name)) {
            return Err(format!("the file name `{name}` leaves the checkpoint's folder"));
        }
        for (name, TensorRecord { dtype, shape, split }) in &self.tensors {
            let bytes = shape.iter().try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len.max(1)));
            if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) || !split.fits(shape) {
                return Err(format!("`{name}` of shape {shape:?} cannot be cut by {split:?}"));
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
