//! Lazy reading of the weights in a Hugging Face folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::file::{FileReader, is_plain_name};
use crate::header::Header;
use crate::{Budget, Dtype, Error, Region, Result};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const BUFFER_BYTES: usize = 256 << 10;

struct Stored {
    file: usize,
    offset: u64,
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
}

/// The safetensors weights of a Hugging Face folder, in one file or in several with an index.
pub struct Published {
    folder: PathBuf,
    budget: Budget,
    files: Vec<PathBuf>,
    tensors: BTreeMap<String, Stored>,
}

impl Published {
    /// Reads the headers of the weights in `folder`.
    pub fn open(folder: impl AsRef<Path>, budget: Budget) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        let files: Vec<_> = file_names(&folder)?.iter().map(|name| folder.join(name)).collect();
        let mut tensors = BTreeMap::new();
        for (file, path) in files.iter().enumerate() {
            let header = Header::read(&mut FileReader::open(path.clone(), budget)?)?;
            for (name, info) in header.table.tensors() {
                let offset = (header.bytes.len() + info.data_offsets.0) as u64;
                let stored = Stored { file, offset, dtype: info.dtype, shape: info.shape.clone() };
                if tensors.insert(name.clone(), stored).is_some() {
                    return Err(Error::damaged(path, format!("`{name}` is also in another file")));
                }
            }
        }
        Ok(Self { folder, budget, files, tensors })
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Each tensor's name and shape.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, stored)| (name.as_str(), stored.shape.as_slice()))
    }

    /// Fills `out` with a region of the tensor `name`.
    pub fn read(&self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let missing = || Error::Request(format!("{} has no tensor `{name}`", self.folder.display()));
        let stored = self.tensors.get(name).ok_or_else(missing)?;
        region.check(name, &stored.shape, out.len())?;
        let path = &self.files[stored.file];
        let dtype = Dtype::from_header(stored.dtype).ok_or_else(|| {
            let reason = format!("`{name}` is stored as {:?}; use weights in f32, f16 or bf16", stored.dtype);
            Error::unsupported(path, reason)
        })?;
        let (mut file, mut buffer) = (FileReader::open(path.clone(), self.budget)?, Vec::new());
        for run in region.runs_in(Region::whole(&stored.shape).ranges()) {
            let mut offset = stored.offset + (run.source * dtype.size()) as u64;
            for out in out[run.target..][..run.len].chunks_mut(BUFFER_BYTES / dtype.size()) {
                buffer.resize(out.len() * dtype.size(), 0);
                file.read_at(offset, &mut buffer)?;
                dtype.decode(&buffer, out);
                offset += buffer.len() as u64;
            }
        }
        Ok(())
    }
}

fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    // transformers prefers the single file too.
    if folder.join(SINGLE_FILE).exists() {
        return Ok(BTreeSet::from([SINGLE_FILE.to_owned()]));
    }
    let path = &folder.join(INDEX);
    if !path.exists() {
        let reason = format!(
            "it has neither {SINGLE_FILE} nor {INDEX}. Save the model as safetensors, \
             or name its config.json to start from fresh weights"
        );
        return Err(Error::unsupported(folder, reason));
    }
    let index: Index = serde_json::from_slice(&fs::read(path).map_err(Error::io("read", path))?)
        .map_err(|error| Error::damaged(path, format!("it is not an index ({error})")))?;
    match index.weight_map.values().find(|name| !is_plain_name(name)) {
        Some(name) => Err(Error::damaged(path, format!("the file name `{name}` leaves the folder"))),
        None => Ok(index.weight_map.into_values().collect()),
    }
}
