//! The start of a safetensors file: a length, then a JSON table of tensors that tile the rest.

use std::collections::HashMap;

use safetensors::tensor::{Metadata, TensorInfo};

use crate::stream::{HEADER_FETCH, ReadAhead};
use crate::{Error, Result};

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

pub(crate) struct Header {
    pub table: Metadata,
    /// The header as stored; its length is where the data starts.
    pub bytes: Vec<u8>,
}

impl Header {
    pub(crate) fn read(file: &mut ReadAhead) -> Result<Self> {
        let mut prefix = [0; 8];
        file.expect(0, HEADER_FETCH);
        file.read_at(0, &mut prefix)?;
        let json_len = u64::from_le_bytes(prefix);
        if json_len > LONGEST_HEADER.min(file.len().saturating_sub(8)) {
            let reason = match &prefix {
                b"version " => "it is a Git LFS pointer, so run `git lfs pull`",
                _ => "it does not start like a safetensors file",
            };
            return Err(Error::damaged(&file.path(), reason));
        }
        let mut bytes = vec![0; 8 + json_len as usize];
        file.read_at(0, &mut bytes)?;
        // Deserializing also checks that the tensors' shapes and offsets tile the data.
        let table: Metadata = serde_json::from_slice(&bytes[8..]).map_err(|error| {
            Error::damaged(&file.path(), format!("its header is invalid ({error})"))
        })?;
        let expected = (table.data_len() as u64).saturating_add(bytes.len() as u64);
        if expected != file.len() {
            return Err(Error::damaged(
                &file.path(),
                format!("it has {} bytes, not {expected}", file.len()),
            ));
        }
        Ok(Self { table, bytes })
    }

    /// The stored header for tensors that follow each other in this order.
    pub(crate) fn encode(
        tensors: impl Iterator<Item = (String, safetensors::Dtype, Vec<usize>)>,
    ) -> Result<Vec<u8>> {
        let mut end = 0;
        let infos = tensors.map(|(name, dtype, shape)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (
                name,
                TensorInfo {
                    dtype,
                    shape,
                    data_offsets: (start, end),
                },
            )
        });
        let invalid = |error: &dyn std::error::Error| {
            Error::Request(format!("cannot describe the tensors: {error}"))
        };
        let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let table = Metadata::new(Some(notes), infos.collect()).map_err(|error| invalid(&error))?;
        let mut json = serde_json::to_vec(&table).map_err(|error| invalid(&error))?;
        json.resize(json.len().next_multiple_of(8), b' ');
        Ok([&(json.len() as u64).to_le_bytes(), json.as_slice()].concat())
    }
}
