//! Finds the tensors in a file of `torch.save`.
//!
//! The file is an uncompressed zip archive. Its `data.pkl` describes each tensor as a view of a
//! *storage*, and `data/KEY` holds that storage's bytes. A contiguous tensor is therefore one range of
//! the file, and is read as lazily as one in a safetensors file.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use rawzip::{CompressionMethod, ReaderAt, ZipLocator};
use safetensors::Dtype;

use super::pickle::{Id, Object, Pickle};
use super::tensor::StoredTensor;
use crate::stream::ReadAhead;
use crate::{Error, Result};

const LARGEST_PICKLE: u64 = 64 << 20;
const MOST_DIMENSIONS: usize = 16;
/// Training scripts put the state dict under one of these keys, beside the optimizer's.
const STATE_DICT_KEYS: [&str; 3] = ["model", "state_dict", "model_state_dict"];
const REMEDY: &str = "load it in PyTorch, and save it with save_pretrained";

/// The bytes of the file that each member of the archive takes, by its name below the top folder.
type Members = BTreeMap<String, Range<u64>>;

pub(super) fn tensors_in(file: &mut ReadAhead) -> Result<Vec<(String, StoredTensor)>> {
    let path = file.path();
    let refuse = |problem: &str| Error::unsupported(&path, format!("{problem}; {REMEDY}"));
    let members = members_of(file).map_err(|error| {
        refuse(&format!(
            "it is cut short, or not as torch.save has written files since PyTorch 1.6 ({error})"
        ))
    })?;

    let program = members
        .get("data.pkl")
        .filter(|range| range.end - range.start <= LARGEST_PICKLE);
    let program = program.ok_or_else(|| refuse("it holds no state dict"))?;
    let mut bytes = vec![0; (program.end - program.start) as usize];
    file.read_at(program.start, &mut bytes)?;
    let pickle = Pickle::parse(&bytes)
        .ok_or_else(|| refuse("it holds more than tensors and plain values"))?;

    let entries = pickle
        .state_dict()
        .ok_or_else(|| refuse("it holds a whole object, and no state dict"))?;
    let mut tensors = Vec::new();
    for (name, id) in entries {
        let tensor = pickle
            .tensor(id, &members)
            .ok_or_else(|| refuse(&format!("`{name}` is no plain, contiguous tensor")))?;
        tensors.push((name.to_owned(), tensor));
    }
    Ok(tensors)
}

struct Archive<'a>(RefCell<&'a mut ReadAhead>);

impl ReaderAt for Archive<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut file = self.0.borrow_mut();
        let len = file.len().saturating_sub(offset).min(buffer.len() as u64) as usize;
        if len > 0 {
            file.read_at(offset, &mut buffer[..len])
                .map_err(io::Error::other)?;
        }
        Ok(len)
    }
}

fn members_of(file: &mut ReadAhead) -> Result<Members, rawzip::Error> {
    let file_len = file.len();
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let located =
        ZipLocator::new().locate_in_reader(Archive(RefCell::new(file)), &mut buffer, file_len);
    let archive = located.map_err(|(_, error)| error)?;

    let mut members = Members::new();
    let mut entries = archive.entries(&mut buffer);
    while let Some(entry) = entries.next_entry()? {
        let path = String::from_utf8_lossy(entry.file_path().as_bytes()).into_owned();
        let (start, end) = archive
            .get_entry(entry.wayfinder())?
            .compressed_data_range();
        if let Some((_, name)) = path.split_once('/')
            && entry.compression_method() == CompressionMethod::STORE
            && (start..=file_len).contains(&end)
        {
            members.insert(name.to_owned(), start..end);
        }
    }
    Ok(members)
}

impl Pickle {
    fn state_dict(&self) -> Option<Vec<(&str, Id)>> {
        let top = self.entries(self.root)?;
        let nested = top
            .iter()
            .filter(|(key, _)| STATE_DICT_KEYS.contains(key))
            .find_map(|&(_, id)| self.entries(id));
        Some(nested.unwrap_or(top))
    }

    /// The tensor that `id` rebuilds, if it is contiguous and lies within its storage.
    fn tensor(&self, id: Id, members: &Members) -> Option<StoredTensor> {
        // A parameter wraps its tensor, which is the first argument.
        let wrappers = ["_rebuild_parameter", "_rebuild_parameter_with_state"];
        let id = match wrappers
            .into_iter()
            .find_map(|wrapper| self.arguments_of(id, wrapper))
        {
            Some(arguments) => *arguments.first()?,
            None => id,
        };
        let &[storage, offset, shape, strides, ..] = self.arguments_of(id, "_rebuild_tensor_v2")?
        else {
            return None;
        };
        let Object::Persistent(storage) = self.objects[storage] else {
            return None;
        };
        let &[_, class, key, ..] = self.items(storage)? else {
            return None;
        };
        let dtype = dtype_of(self.name(class)?)?;
        let shape = self.numbers(shape)?;
        let strides = self.numbers(strides)?;

        let mut len: usize = 1;
        for (&dim_len, &stride) in shape.iter().zip(&strides).rev() {
            if dim_len > 1 && stride != len {
                return None;
            }
            len = len.checked_mul(dim_len)?;
        }

        let storage = members.get(&format!("data/{}", self.name(key)?))?;
        let byte_at = |value: usize| {
            storage
                .start
                .checked_add((value as u64).checked_mul(dtype.bitsize() as u64 / 8)?)
        };
        let offset = self.number(offset)?;
        let bytes = byte_at(offset)?..byte_at(offset.checked_add(len)?)?;
        (shape.len() == strides.len() && bytes.end <= storage.end).then_some(StoredTensor {
            bytes,
            dtype,
            shape,
        })
    }

    /// The arguments of a call of `function`, if `id` is one.
    fn arguments_of(&self, id: Id, function: &str) -> Option<&[Id]> {
        match self.objects[id] {
            Object::Call {
                function: called,
                arguments,
            } if self.name(called)? == function => self.items(arguments),
            _ => None,
        }
    }

    fn entries(&self, id: Id) -> Option<Vec<(&str, Id)>> {
        let Object::Dict(items) = &self.objects[id] else {
            return None;
        };
        let (pairs, _) = items.as_chunks();
        pairs
            .iter()
            .map(|&[key, value]| Some((self.name(key)?, value)))
            .collect()
    }

    fn items(&self, id: Id) -> Option<&[Id]> {
        match &self.objects[id] {
            Object::Sequence(items) => Some(items),
            _ => None,
        }
    }

    fn name(&self, id: Id) -> Option<&str> {
        match &self.objects[id] {
            Object::Text(name) | Object::Global(name) if name.len() < 1024 => Some(name),
            _ => None,
        }
    }

    fn number(&self, id: Id) -> Option<usize> {
        match self.objects[id] {
            Object::Int(number) => Some(number),
            _ => None,
        }
    }

    fn numbers(&self, id: Id) -> Option<Vec<usize>> {
        let items = self
            .items(id)
            .filter(|items| items.len() <= MOST_DIMENSIONS)?;
        items.iter().map(|&item| self.number(item)).collect()
    }
}

/// Types other than floats are those of buffers, such as a causal mask, which are never read.
fn dtype_of(storage_class: &str) -> Option<Dtype> {
    Some(match storage_class {
        "FloatStorage" => Dtype::F32,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::BF16,
        "DoubleStorage" => Dtype::F64,
        "BoolStorage" => Dtype::BOOL,
        "ByteStorage" => Dtype::U8,
        "CharStorage" => Dtype::I8,
        "IntStorage" => Dtype::I32,
        "LongStorage" => Dtype::I64,
        _ => return None,
    })
}
