//! Reads any region of a published tensor. All headers are read at the start, and one file at a
//! time is open after that.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::names::{INDEX, SINGLE_FILE, WEIGHT_FILES};
use super::tensor::StoredTensor;
use super::torch;
use crate::header::Header;
use crate::location::is_plain_name;
use crate::stream::{Buffers, ReadAhead};
use crate::{Budget, Dtype, Error, Location, Region, Result};

const DECODED_AT_ONCE: usize = 64 << 10;
const LARGEST_INDEX: u64 = 256 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

struct Stored {
    /// An index into `Published::files`.
    file: usize,
    tensor: StoredTensor,
}

/// The weights of a Hugging Face folder, read lazily: safetensors or files of `torch.save`, one or several
/// with an index.
pub struct Published {
    folder: Location,
    buffers: Buffers,
    files: Vec<Location>,
    tensors: BTreeMap<String, Stored>,
    /// The file last read from, with its index.
    open: Option<(usize, ReadAhead)>,
}

impl Published {
    /// Reads the headers of the weights in `folder`.
    pub fn open(folder: impl Into<Location>, budget: Budget) -> Result<Self> {
        let folder = folder.into();
        let buffers = Buffers::new(budget);
        let files: Vec<_> = file_names(&folder)?
            .iter()
            .map(|name| folder.join(name))
            .collect();

        let mut tensors = BTreeMap::new();
        for (file, location) in files.iter().enumerate() {
            for (name, tensor) in tensors_in(location, &buffers)? {
                if tensors
                    .insert(name.clone(), Stored { file, tensor })
                    .is_some()
                {
                    let reason = format!("`{name}` is also in another file");
                    return Err(Error::damaged(&location.describe(), reason));
                }
            }
        }
        Ok(Self {
            folder,
            buffers,
            files,
            tensors,
            open: None,
        })
    }

    /// The folder.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// Each tensor's name and shape.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors
            .iter()
            .map(|(name, stored)| (name.as_str(), stored.tensor.shape.as_slice()))
    }

    /// How the tensor `name` is stored, if it exists and in a way that can be read.
    pub fn dtype(&self, name: &str) -> Result<Dtype> {
        let stored = self.stored(name)?;
        Dtype::from_header(stored.tensor.dtype).ok_or_else(|| {
            let reason = format!(
                "`{name}` is stored as {:?}; use weights in f32, f16 or bf16",
                stored.tensor.dtype
            );
            Error::unsupported(&self.files[stored.file].describe(), reason)
        })
    }

    /// Fills `out` with a region of the tensor `name`.
    pub fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let dtype = self.dtype(name)?;
        let stored = self.stored(name)?;
        region.check(name, &stored.tensor.shape, out.len())?;
        let file_index = stored.file;
        let bytes = stored.tensor.bytes.clone();
        let whole = Region::whole(&stored.tensor.shape);

        let mut file = self.take_file(file_index)?;
        let mut encoded = Vec::new();
        for run in region.runs_in(whole.ranges()) {
            let mut offset = bytes.start + (run.source * dtype.size()) as u64;
            let run_end = offset + (run.len * dtype.size()) as u64;
            file.hint_read_ahead(run_end, bytes.end);

            for values in out[run.target..][..run.len].chunks_mut(DECODED_AT_ONCE) {
                encoded.resize(values.len() * dtype.size(), 0);
                file.read_at(offset, &mut encoded)?;
                dtype.decode(&encoded, values);
                offset += encoded.len() as u64;
            }
        }
        self.open = Some((file_index, file));
        Ok(())
    }

    /// Takes the open file if it is number `index`. Otherwise closes that file and opens this one.
    fn take_file(&mut self, index: usize) -> Result<ReadAhead> {
        if let Some((open_index, file)) = self.open.take()
            && open_index == index
        {
            return Ok(file);
        }
        ReadAhead::open(self.files[index].clone(), &self.buffers)
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        self.tensors
            .get(name)
            .ok_or_else(|| Error::Request(format!("{} has no tensor `{name}`", self.folder)))
    }
}

fn tensors_in(location: &Location, buffers: &Buffers) -> Result<Vec<(String, StoredTensor)>> {
    let mut file = ReadAhead::open(location.clone(), buffers)?;
    if location
        .path()
        .extension()
        .is_some_and(|extension| extension == "bin")
    {
        return torch::tensors_in(&mut file);
    }

    let header = Header::read(&mut file)?;
    let mut tensors = Vec::new();
    for (name, info) in header.table.tensors() {
        let (start, end) = info.data_offsets;
        let tensor = StoredTensor {
            bytes: header.file_offset(start)..header.file_offset(end),
            dtype: info.dtype,
            shape: info.shape.clone(),
        };
        tensors.push((name, tensor));
    }
    Ok(tensors)
}

fn file_names(folder: &Location) -> Result<BTreeSet<String>> {
    for (single_file, index) in WEIGHT_FILES {
        if folder.join(single_file).is_file()? {
            return Ok(BTreeSet::from([single_file.to_owned()]));
        }
        if folder.join(index).is_file()? {
            return shards_in(&folder.join(index));
        }
    }
    let reason = format!(
        "it has neither {SINGLE_FILE} nor {INDEX}, and no pytorch_model.bin. Save the model as \
         safetensors, or name its config.json to start from fresh weights"
    );
    Err(Error::unsupported(&folder.describe(), reason))
}

fn shards_in(file: &Location) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let bytes = file.read(LARGEST_INDEX)?;
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    let index: Index = serde_json::from_slice(json).map_err(|error| {
        Error::damaged(&file.describe(), format!("it is not an index ({error})"))
    })?;
    for name in index.weight_map.values() {
        if !is_plain_name(name) {
            let reason = format!("the file name `{name}` leaves the folder");
            return Err(Error::damaged(&file.describe(), reason));
        }
    }
    Ok(index.weight_map.into_values().collect())
}
