//! The start of a safetensors file: an 8-byte length, and then a JSON table of that length, whose
//! tensors tile the rest of the file.

use std::collections::HashMap;

use safetensors::tensor::{Metadata, TensorInfo};

use crate::stream::{HEADER_FETCH, ReadAhead};
use crate::{Error, Result};

const LENGTH_BYTES: usize = 8;
/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

pub(crate) struct Header {
    pub table: Metadata,
    /// The header as stored; its length is where the data starts.
    pub bytes: Vec<u8>,
}

/// A tensor that a header is to describe.
pub(crate) struct HeaderItem {
    pub name: String,
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
}

impl Header {
    pub(crate) fn read(file: &mut ReadAhead) -> Result<Self> {
        let mut prefix = [0; LENGTH_BYTES];
        file.hint_read_ahead(0, HEADER_FETCH);
        file.read_at(0, &mut prefix)?;

        let json_len = u64::from_le_bytes(prefix);
        let rest_of_file = file.len().saturating_sub(LENGTH_BYTES as u64);
        if json_len > LONGEST_HEADER.min(rest_of_file) {
            let reason = match &prefix {
                b"version " => "it is a Git LFS pointer, so run `git lfs pull`",
                _ => "it does not start like a safetensors file",
            };
            return Err(Error::damaged(&file.path(), reason));
        }

        let mut bytes = vec![0; LENGTH_BYTES + json_len as usize];
        file.read_at(0, &mut bytes)?;
        // Deserializing also checks that the tensors' shapes and offsets tile the data.
        let table: Metadata = serde_json::from_slice(&bytes[LENGTH_BYTES..]).map_err(|error| {
            Error::damaged(&file.path(), format!("its header is invalid ({error})"))
        })?;

        let expected_len = (table.data_len() as u64).saturating_add(bytes.len() as u64);
        if expected_len != file.len() {
            let reason = format!("it has {} bytes, not {expected_len}", file.len());
            return Err(Error::damaged(&file.path(), reason));
        }
        Ok(Self { table, bytes })
    }

    /// Turns an offset in the table, which counts from the header's end, into one in the file.
    pub(crate) fn file_offset(&self, data_offset: usize) -> u64 {
        (self.bytes.len() + data_offset) as u64
    }

    /// The stored header for tensors that follow each other in this order.
    pub(crate) fn encode(tensors: impl Iterator<Item = HeaderItem>) -> Result<Vec<u8>> {
        let mut infos = Vec::new();
        let mut start = 0;
        for HeaderItem { name, dtype, shape } in tensors {
            let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
            let info = TensorInfo {
                dtype,
                shape,
                data_offsets: (start, end),
            };
            infos.push((name, info));
            start = end;
        }

        let invalid = |error: &dyn std::error::Error| {
            Error::Request(format!("cannot describe the tensors: {error}"))
        };
        let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let table = Metadata::new(Some(notes), infos).map_err(|error| invalid(&error))?;
        let mut json = serde_json::to_vec(&table).map_err(|error| invalid(&error))?;
        // Padding aligns the data, for readers that map the file.
        json.resize(json.len().next_multiple_of(8), b' ');

        let prefix = (json.len() as u64).to_le_bytes();
        Ok([&prefix, json.as_slice()].concat())
    }
}
