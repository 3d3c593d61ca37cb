//! Reads any region of a published tensor. All headers are read at the start, and one file at a
//! time is open after that.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype as FileDtype;
use serde::Deserialize;

use super::files::{Files, Stored};
use super::fp8::{self, Fp8Tensor};
use super::json::json_in;
use super::mxfp4::{self, Mxfp4Tensor};
use super::names::{ADAPTER_FILES, INDEX, SINGLE_FILE, WEIGHT_FILES};
use super::tensor::StoredTensor;
use super::torch;
use crate::header::Header;
use crate::location::is_plain_name;
use crate::stream::{Buffers, ReadAhead};
use crate::{Budget, Dtype, Error, Location, Region, Result};

const DECODED_AT_ONCE: usize = 64 << 10;
const LARGEST_INDEX: u64 = 256 << 20;

/// A tensor as a model sees it, which may be two in the files.
enum Entry {
    Plain(Stored),
    Fp8(Fp8Tensor),
    Mxfp4(Mxfp4Tensor),
}

impl Entry {
    fn shape(&self) -> &[usize] {
        match self {
            Self::Plain(stored) => &stored.tensor.shape,
            Self::Fp8(tensor) => &tensor.values.tensor.shape,
            Self::Mxfp4(tensor) => &tensor.shape,
        }
    }
}

/// The weights of a Hugging Face folder, read lazily: safetensors or files of `torch.save`, one or several
/// with an index. A weight in fp8 or MXFP4 appears together with its scales, as one tensor.
pub struct Published {
    folder: Location,
    files: Files,
    tensors: BTreeMap<String, Entry>,
}

impl Published {
    /// Reads the headers of the weights in `folder`.
    pub fn open(folder: impl Into<Location>, budget: Budget) -> Result<Self> {
        let folder = folder.into();
        let names = file_names(&folder)?;
        Self::open_files(folder, &names, budget)
    }

    /// Reads the header of the weights of the PEFT adapter in `folder`.
    #[doc(hidden)]
    pub fn open_adapter(folder: impl Into<Location>, budget: Budget) -> Result<Self> {
        let folder = folder.into();
        for name in ADAPTER_FILES {
            if folder.join(name).is_file()? {
                return Self::open_files(folder, &BTreeSet::from([name.to_owned()]), budget);
            }
        }
        let reason = format!(
            "it has no {}; give the whole folder that PEFT saved",
            ADAPTER_FILES[0]
        );
        Err(Error::unsupported(&folder.describe(), reason))
    }

    fn open_files(folder: Location, names: &BTreeSet<String>, budget: Budget) -> Result<Self> {
        let buffers = Buffers::new(budget);
        let files: Vec<_> = names.iter().map(|name| folder.join(name)).collect();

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
            tensors: join_with_scales(tensors, &folder, &files)?,
            files: Files::new(files, buffers),
            folder,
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
            .map(|(name, entry)| (name.as_str(), entry.shape()))
    }

    /// How the tensor `name` is stored, if it exists and in a way that can be read. For a quantized one
    /// it is the smallest type that holds the widened values.
    pub fn dtype(&self, name: &str) -> Result<Dtype> {
        let stored = match self.entry(name)? {
            Entry::Plain(stored) => stored,
            Entry::Fp8(_) => return Ok(Dtype::F32),
            Entry::Mxfp4(_) => return Ok(Dtype::Bf16),
        };
        Dtype::from_header(stored.tensor.dtype).ok_or_else(|| {
            let reason = format!(
                "`{name}` is stored as {:?}; use weights in f32, f16 or bf16, in fp8 with `{name}{}`, or in MXFP4",
                stored.tensor.dtype,
                fp8::SCALES_SUFFIX
            );
            Error::unsupported(&self.files.locations[stored.file].describe(), reason)
        })
    }

    /// Whether the tensor `name` is in fp8 or MXFP4.
    #[doc(hidden)]
    pub fn is_quantized(&self, name: &str) -> bool {
        matches!(
            self.tensors.get(name),
            Some(Entry::Fp8(_) | Entry::Mxfp4(_))
        )
    }

    /// Fills `out` with a region of the tensor `name`.
    pub fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let dtype = self.dtype(name)?;
        let entry = &self.tensors[name];
        region.check(name, entry.shape(), out.len())?;
        let stored = match entry {
            Entry::Plain(stored) => stored,
            Entry::Fp8(tensor) => return tensor.read(&mut self.files, region, out),
            Entry::Mxfp4(tensor) => return tensor.read(&mut self.files, region, out),
        };

        let size = dtype.size();
        let whole = Region::whole(entry.shape());
        for run in region.runs_in(whole.ranges()) {
            let bytes = run.source * size..(run.source + run.len) * size;
            self.files
                .read(stored, bytes, DECODED_AT_ONCE * size, |offset, encoded| {
                    dtype.decode(
                        encoded,
                        &mut out[run.target + offset / size..][..encoded.len() / size],
                    );
                })?;
        }
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.tensors
            .get(name)
            .ok_or_else(|| Error::Request(format!("{} has no tensor `{name}`", self.folder)))
    }
}

/// Makes one entry of each quantized tensor and its scales.
fn join_with_scales(
    mut stored: BTreeMap<String, Stored>,
    folder: &Location,
    files: &[Location],
) -> Result<BTreeMap<String, Entry>> {
    let mut entries = BTreeMap::new();
    let mut block_size = None;
    // The name of a tensor's scales sorts after its own.
    while let Some((name, values)) = stored.pop_first() {
        let file = &files[values.file];
        let misfit = |reason| {
            Error::unsupported(
                &file.describe(),
                format!("`{name}` cannot be widened: {reason}"),
            )
        };

        if values.tensor.dtype == FileDtype::F8_E4M3
            && let Some(scales) = stored.remove(&format!("{name}{}", fp8::SCALES_SUFFIX))
        {
            let block = match block_size {
                Some(block) => block,
                None => *block_size.insert(fp8::block_size(folder)?),
            };
            let tensor = Fp8Tensor::new(values, scales, block).map_err(misfit)?;
            entries.insert(name, Entry::Fp8(tensor));
        } else if values.tensor.dtype == FileDtype::U8
            && let Some(stem) = name.strip_suffix(mxfp4::BLOCKS_SUFFIX)
            && !entries.contains_key(stem)
            && let Some(scales) = stored.remove(&format!("{stem}{}", mxfp4::SCALES_SUFFIX))
        {
            let tensor = Mxfp4Tensor::new(values, scales).map_err(misfit)?;
            entries.insert(stem.to_owned(), Entry::Mxfp4(tensor));
        } else {
            entries.insert(name, Entry::Plain(values));
        }
    }
    Ok(entries)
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

    let index: Index = json_in(file, LARGEST_INDEX, "an index")?;
    for name in index.weight_map.values() {
        if !is_plain_name(name) {
            let reason = format!("the file name `{name}` leaves the folder");
            return Err(Error::damaged(&file.describe(), reason));
        }
    }
    Ok(index.weight_map.into_values().collect())
}
