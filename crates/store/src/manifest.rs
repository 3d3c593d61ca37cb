//! The one file that says what a checkpoint holds.
//!
//! The manifest is written last and atomically, so a folder with a manifest is a whole checkpoint.
//! Its size grows with tensors and files, never with pieces. It holds its own checksum, computed
//! with zeros in that checksum's place, and a digest of every other file.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::checksum::hex_checksum;
use crate::location::{is_plain_name, unique_tag};
use crate::{Dtype, Error, Location, Region, Result, SplitRule};

/// The manifest's file name. A folder without it is not a checkpoint.
pub const MANIFEST: &str = "manifest.json";

const FORMAT: &str = "ashloom-checkpoint";
/// The latest version of the format. A checkpoint is written in the earliest that can express it.
const VERSION: u64 = 3;
/// The first version in which a checkpoint may have a [`Base`].
const VERSION_WITH_BASE: u64 = 3;
/// What stands in the place of the manifest's own checksum while that is computed.
const BLANK_CHECKSUM: &str = "0000000000000000";
const LARGEST_MANIFEST: u64 = 256 << 20;
const MOST_ENTRY_VALUES: usize = 1 << 28;
const MOST_DIMENSIONS: usize = 16;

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
    /// The model that has the weights which `tensors` leaves out, if any are left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Base>,
    /// The logical tensors, by name.
    pub tensors: BTreeMap<String, TensorRecord>,
    /// The files that [`write_shard`](crate::write_shard) returned to all writers.
    pub files: Vec<FileRecord>,
    /// The small files beside the tensors, by name.
    pub(crate) attachments: BTreeMap<String, Attachment>,
}

/// The model from which a checkpoint of adapters takes its frozen weights.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Base {
    /// Its path, its URL, or its name and commit on the Hugging Face Hub.
    pub name: String,
    /// A checksum of the values of those weights, in whatever files they are.
    pub digest: String,
}

impl Base {
    /// Describes a base.
    #[doc(hidden)]
    pub fn new(name: String, digest: String) -> Self {
        Self { name, digest }
    }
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
        let mut bytes = self.dtype.size() as u64;
        for &len in &self.shape {
            bytes = bytes.saturating_mul(len as u64);
        }
        bytes
    }

    /// The regions that `writer` writes.
    pub fn pieces_of(&self, writer: usize) -> impl Iterator<Item = Region> {
        self.split
            .pieces_of(&self.shape, writer)
            .map(|piece| piece.region)
    }

    /// Whether the tensor could be allocated, and cut by its rule.
    fn is_possible(&self) -> bool {
        // An empty dimension must not hide an overflow in the others.
        let mut bytes = self.dtype.size();
        for &len in &self.shape {
            bytes = bytes.saturating_mul(len.max(1));
        }
        bytes <= isize::MAX as usize
            && self.shape.len() <= MOST_DIMENSIONS
            && self.split.fits(&self.shape)
    }
}

impl Default for Manifest {
    fn default() -> Self {
        Self {
            checksum: BLANK_CHECKSUM.into(),
            format: FORMAT.into(),
            version: 1,
            block_bytes: 256 << 10,
            entry_values: MOST_ENTRY_VALUES,
            metadata: BTreeMap::new(),
            base: None,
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

    /// The name of every file in the checkpoint's folder, the manifest first.
    #[doc(hidden)]
    pub fn file_names(&self) -> Vec<String> {
        let mut names = vec![MANIFEST.to_owned()];
        names.extend(self.files.iter().map(|file| file.name.clone()));
        names.extend(self.attachments.values().map(|small| small.file.clone()));
        names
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
        folder.create_folder()?;
        folder.join(&file).write_new(bytes)?;

        let attachment = Attachment {
            file,
            bytes: bytes.len() as u64,
            checksum: hex_checksum(bytes),
        };
        self.attachments.insert(name.to_owned(), attachment);
        Ok(())
    }

    /// Writes the manifest, atomically, which makes `folder` a checkpoint. Call it after every writer has finished.
    ///
    /// It never replaces another manifest.
    pub fn commit(mut self, folder: &Location) -> Result<()> {
        self.check()
            .map_err(|reason| Error::Request(format!("cannot commit {folder}: {reason}")))?;

        let versions = self
            .tensors
            .values()
            .map(|tensor| tensor.split.format_version());
        let for_base = self.base.as_ref().map(|_| VERSION_WITH_BASE);
        self.version = versions.chain(for_base).max().unwrap_or(1);
        self.checksum = BLANK_CHECKSUM.into();
        let json =
            serde_json::to_string(&self).map_err(|error| Error::Request(error.to_string()))?;
        let blank_text = json + "\n";
        let checksum = hex_checksum(blank_text.as_bytes());
        let text = blank_text.replacen(BLANK_CHECKSUM, &checksum, 1);
        folder.join(MANIFEST).commit(text.as_bytes())
    }

    /// Reads and checks the manifest in `folder`.
    #[doc(hidden)]
    pub fn read(folder: &Location) -> Result<Self> {
        /// The keys that every version of the format has.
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
        let bytes = file.read(LARGEST_MANIFEST)?;
        let text = String::from_utf8(bytes).map_err(|error| invalid(&error))?;
        let preamble: Preamble = serde_json::from_str(&text).map_err(|error| invalid(&error))?;

        // The version is checked first, because a later one may compute the checksum differently.
        if preamble.format == FORMAT && preamble.version > VERSION {
            let reason = format!(
                "its format is version {}, and this release reads up to {VERSION}; upgrade Ashloom",
                preamble.version
            );
            return Err(Error::unsupported(path, reason));
        }
        let checksum = hex_checksum(
            text.replacen(&preamble.checksum, BLANK_CHECKSUM, 1)
                .as_bytes(),
        );
        if checksum != preamble.checksum {
            return Err(Error::damaged(path, "its checksum does not match"));
        }

        let manifest: Self = serde_json::from_str(&text).map_err(|error| invalid(&error))?;
        manifest
            .check()
            .map_err(|reason| Error::damaged(path, reason))?;
        Ok(manifest)
    }

    /// Checks all that is later used to allocate, index or open.
    fn check(&self) -> Result<(), String> {
        self.check_tensors()?;
        self.check_file_names()?;

        let needed = self.tensor_bytes();
        let file_sizes = self.files.iter().map(|file| file.bytes);
        let stored = file_sizes.fold(0, u64::saturating_add);
        if needed > stored {
            return Err(format!(
                "its tensors have {needed} bytes, and the files of its writers only {stored}"
            ));
        }
        Ok(())
    }

    fn check_file_names(&self) -> Result<(), String> {
        let shard_names = self.files.iter().map(|file| &file.name);
        let attached_names = self.attachments.values().map(|attachment| &attachment.file);
        let mut names = BTreeSet::new();
        for name in shard_names.chain(attached_names) {
            if !names.insert(name) {
                return Err(format!("it lists the file `{name}` twice"));
            }
        }
        // An attachment's own name becomes a file's name when the checkpoint is exported.
        for name in names.into_iter().chain(self.attachments.keys()) {
            if !is_plain_name(name) {
                return Err(format!(
                    "the file name `{name}` leaves the checkpoint's folder"
                ));
            }
        }
        Ok(())
    }

    /// The checks that can be made before any file is written.
    pub(crate) fn check_tensors(&self) -> Result<(), String> {
        let is_known_format = self.format == FORMAT && self.version != 0;
        let blocks_fit =
            self.block_bytes.is_power_of_two() && (16..=1 << 20).contains(&self.block_bytes);
        let entries_fit = (1..=MOST_ENTRY_VALUES).contains(&self.entry_values);
        if !(is_known_format && blocks_fit && entries_fit) {
            return Err("its format, block size or entry size is unknown".into());
        }

        for (name, tensor) in &self.tensors {
            if !tensor.is_possible() {
                return Err(format!(
                    "`{name}` of shape {:?} cannot be cut by {:?}",
                    tensor.shape, tensor.split
                ));
            }
            // The keys of cut entries hold an `@`, and the format's own keys start with `__`.
            if name.is_empty() || name.contains('@') || name.starts_with("__") {
                return Err(format!(
                    "`{name}` cannot name a tensor: it must not be empty, hold `@` or start with `__`"
                ));
            }
        }
        Ok(())
    }
}
