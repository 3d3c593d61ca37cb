//! The header of a `.npy` file of integers.
//!
//! After the magic come a version, the header's length, and a Python literal such as
//! `{'descr': '<u2', 'fortran_order': False, 'shape': (1000,), }`. The values follow, and are mapped
//! like any other token file's.

use std::path::Path;

use serde::Deserialize;

use super::megatron::TokenWidth;
use crate::{Error, Result};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit, beyond which `numpy.load` refuses a file too.
const MAX_LITERAL_BYTES: u32 = 10_000;

pub(super) struct IntegerArray {
    pub header_bytes: u64,
    pub width: TokenWidth,
    /// The number of values, over all dimensions.
    pub len: u64,
}

#[derive(Deserialize)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<u64>,
}

/// `contents` is the whole file at `path`.
pub(super) fn read_header(path: &Path, contents: &[u8]) -> Result<IntegerArray> {
    parse(contents).ok_or_else(|| {
        Error::Input(format!(
            "{} is no whole NumPy array of little-endian integers in row-major order; save \
             numpy.ascontiguousarray(ids, numpy.uint32)",
            path.display()
        ))
    })
}

fn parse(contents: &[u8]) -> Option<IntegerArray> {
    let (literal_len, rest) = match *contents.strip_prefix(MAGIC)? {
        [1, _, a, b, ref rest @ ..] => (u32::from(u16::from_le_bytes([a, b])), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return None,
    };
    if literal_len > MAX_LITERAL_BYTES {
        return None;
    }
    let (literal, values) = rest.split_at_checked(literal_len as usize)?;

    // With these few changes the literal is JSON.
    let json = std::str::from_utf8(literal)
        .ok()?
        .replace("False", "false")
        .replace("True", "true")
        .replace(' ', "")
        .replace('\'', "\"")
        .replace('(', "[")
        .replace(",)", "]")
        .replace(')', "]")
        .replace(",}", "}");
    let header: Header = serde_json::from_str(&json).ok()?;
    if header.fortran_order && header.shape.len() > 1 {
        return None;
    }

    let bytes = header
        .descr
        .strip_prefix(['<', '|'])?
        .strip_prefix(['i', 'u'])?;
    Some(IntegerArray {
        header_bytes: (contents.len() - values.len()) as u64,
        width: TokenWidth::ALL
            .into_iter()
            .find(|width| bytes.parse() == Ok(width.bytes()))?,
        len: header.shape.into_iter().fold(1, u64::saturating_mul),
    })
}
