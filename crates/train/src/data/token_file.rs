//! A `.bin` of little-endian token ids, read as one stream.
//!
//! Three kinds share the extension, and are told apart in this order:
//!
//! 1. Megatron's has an `.idx` beside it, which states the tokens' width.
//! 2. llm.c's starts with a header: a magic number, a version and the number of tokens.
//! 3. nanoGPT's is nothing but 16-bit tokens.

use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::files::sibling;
use super::mapped;
use super::megatron::{self, TokenWidth};
use crate::{Error, Result};

const LLM_C_HEADER_BYTES: u64 = 1024;
const LLM_C_MAGIC_16_BITS: u32 = 20_240_520;
const LLM_C_MAGIC_32_BITS: u32 = 20_240_801;

pub(super) struct TokenFile {
    pub path: PathBuf,
    map: Mmap,
    encoding: Encoding,
    pub token_count: u64,
}

/// How the tokens lie in a file.
struct Encoding {
    header_bytes: u64,
    width: TokenWidth,
}

impl TokenFile {
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let map = mapped::map(&path)?;
        let encoding = detect_encoding(&path, &map)?;

        let bytes = map.len() as u64;
        let token_bytes = encoding.width.bytes();
        if !bytes.is_multiple_of(token_bytes) {
            let problem =
                format!("has {bytes} bytes, which is no whole number of {token_bytes}-byte tokens");
            return Err(damaged(&path, &problem));
        }

        let token_count = (bytes - encoding.header_bytes) / token_bytes;
        Ok(Self {
            path,
            map,
            encoding,
            token_count,
        })
    }

    /// Appends the `len` tokens from position `start` on to `out`.
    pub(super) fn read(&self, start: u64, len: usize, out: &mut Vec<u32>) {
        let token_bytes = self.encoding.width.bytes();
        let offset = self.encoding.header_bytes + start * token_bytes;
        let bytes = mapped::window(&self.map, offset as usize, len * token_bytes as usize);

        match self.encoding.width {
            TokenWidth::Bits16 => {
                let (tokens, _) = bytes.as_chunks();
                out.extend(tokens.iter().map(|&id| u32::from(u16::from_le_bytes(id))));
            }
            TokenWidth::Bits32 => {
                let (tokens, _) = bytes.as_chunks();
                out.extend(tokens.iter().map(|&id| u32::from_le_bytes(id)));
            }
        }
    }
}

/// Finds the kind of a file, and checks its size against any that its index or header states.
fn detect_encoding(path: &Path, contents: &[u8]) -> Result<Encoding> {
    let check_size = |expected: u64, source: &str| {
        let bytes = contents.len() as u64;
        if bytes == expected {
            return Ok(());
        }
        let problem = format!("has {bytes} bytes, and not the {expected} that its {source} states");
        Err(damaged(path, &problem))
    };

    if let Some(index_path) = sibling(path, "idx") {
        let index = megatron::read_index(&index_path)
            .map_err(|error| damaged(&index_path, &format!("is no Megatron index: {error}")))?;
        check_size(index.bin_bytes, "index")?;
        return Ok(Encoding {
            header_bytes: 0,
            width: index.width,
        });
    }

    let (words, _) = contents.as_chunks::<4>();
    let header = words
        .first_chunk::<3>()
        .map(|words| words.map(u32::from_le_bytes));
    let (width, token_count) = match header {
        Some([LLM_C_MAGIC_16_BITS, 1, count]) => (TokenWidth::Bits16, count),
        Some([LLM_C_MAGIC_32_BITS, 7, count]) => (TokenWidth::Bits32, count),
        Some([LLM_C_MAGIC_16_BITS | LLM_C_MAGIC_32_BITS, version, _]) => {
            let problem = format!("has an llm.c header of the unknown version {version}");
            return Err(damaged(path, &problem));
        }
        // nanoGPT's file has nothing to recognize or to check.
        _ => {
            return Ok(Encoding {
                header_bytes: 0,
                width: TokenWidth::Bits16,
            });
        }
    };
    let stated_bytes = LLM_C_HEADER_BYTES + width.bytes() * u64::from(token_count);
    check_size(stated_bytes, "header")?;
    Ok(Encoding {
        header_bytes: LLM_C_HEADER_BYTES,
        width,
    })
}

fn damaged(path: &Path, problem: &str) -> Error {
    Error::Input(format!(
        "{} {problem}; copy or make it again",
        path.display()
    ))
}
