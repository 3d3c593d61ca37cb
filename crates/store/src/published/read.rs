use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{INDEX, SINGLE_FILE};
use crate::header::Header;
use crate::location::is_plain_name;
use crate::stream::{Buffers, ReadAhead};
use crate::{Budget, Dtype, Error, Location, Region, Result};

const DECODED_AT_ONCE: usize = 64 << 10;

struct Stored {
    file: usize,
    bytes: std::ops::Range<u64>,
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
}

/// The safetensors weights of a Hugging Face folder, in one file or in several with an index, read lazily.
pub struct Published {
    folder: Location,
    buffers: Buffers,
    files: Vec<Location>,
    tensors: BTreeMap<String, Stored>,
    /// The file last read from, with its number.
    open: Option<(usize, ReadAhead)>,
}

impl Published {
    /// Reads the headers of the weights in `folder`.
    pub fn open(folder: impl Into<Location>, budget: Budget) -> Result<Self> {
        let (folder, buffers) = (folder.into(), Buffers::new(budget));
        let files: Vec<_> = file_names(&folder)?
            .iter()
            .map(|name| folder.join(name))
            .collect();
        let mut tensors = BTreeMap::new();
        for (file, location) in files.iter().enumerate() {
            let header = Header::read(&mut ReadAhead::open(location.clone(), &buffers)?)?;
            for (name, info) in header.table.tensors() {
                let bytes = (header.bytes.len() + info.data_offsets.0) as u64
                    ..(header.bytes.len() + info.data_offsets.1) as u64;
                if tensors
                    .insert(
                        name.clone(),
                        Stored {
                            file,
                            bytes,
                            dtype: info.dtype,
                            shape: info.shape.clone(),
                        },
                    )
                    .is_some()
                {
                    return Err(Error::damaged(
                        &location.describe(),
                        format!("`{name}` is also in another file"),
                    ));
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
            .map(|(name, stored)| (name.as_str(), stored.shape.as_slice()))
    }

    /// How the tensor `name` is stored, if it exists and in a way that can be read.
    pub fn dtype(&self, name: &str) -> Result<Dtype> {
        let stored = self.stored(name)?;
        Dtype::from_header(stored.dtype).ok_or_else(|| {
            let reason = format!(
                "`{name}` is stored as {:?}; use weights in f32, f16 or bf16",
                stored.dtype
            );
            Error::unsupported(&self.files[stored.file].describe(), reason)
        })
    }

    /// Fills `out` with a region of the tensor `name`.
    pub fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let (dtype, stored) = (self.dtype(name)?, self.stored(name)?);
        region.check(name, &stored.shape, out.len())?;
        let (number, bytes, whole) = (
            stored.file,
            stored.bytes.clone(),
            Region::whole(&stored.shape),
        );
        let mut file = match self.open.take() {
            Some((open, file)) if open == number => file,
            other => {
                drop(other);
                ReadAhead::open(self.files[number].clone(), &self.buffers)?
            }
        };
        let mut buffer = Vec::new();
        for run in region.runs_in(whole.ranges()) {
            let mut offset = bytes.start + (run.source * dtype.size()) as u64;
            file.expect(offset + (run.len * dtype.size()) as u64, bytes.end);
            for out in out[run.target..][..run.len].chunks_mut(DECODED_AT_ONCE) {
                buffer.resize(out.len() * dtype.size(), 0);
                file.read_at(offset, &mut buffer)?;
                dtype.decode(&buffer, out);
                offset += buffer.len() as u64;
            }
        }
        self.open = Some((number, file));
        Ok(())
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        self.tensors
            .get(name)
            .ok_or_else(|| Error::Request(format!("{} has no tensor `{name}`", self.folder)))
    }
}

fn file_names(folder: &Location) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    // transformers prefers the single file too.
    if folder.join(SINGLE_FILE).is_file()? {
        return Ok(BTreeSet::from([SINGLE_FILE.to_owned()]));
    }
    let file = folder.join(INDEX);
    if !file.is_file()? {
        let reason = format!(
            "it has neither {SINGLE_FILE} nor {INDEX}. Save the model as safetensors, \
             or name its config.json to start from fresh weights"
        );
        return Err(Error::unsupported(&folder.describe(), reason));
    }
    let bytes = file.read(256 << 20)?;
    let index: Index =
        serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .map_err(|error| {
                Error::damaged(&file.describe(), format!("it is not an index ({error})"))
            })?;
    match index.weight_map.values().find(|name| !is_plain_name(name)) {
        Some(name) => Err(Error::damaged(
            &file.describe(),
            format!("the file name `{name}` leaves the folder"),
        )),
        None => Ok(index.weight_map.into_values().collect()),
    }
}
