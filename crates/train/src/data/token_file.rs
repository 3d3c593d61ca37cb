//! A file of little-endian token ids, read as one stream.
//!
//! Four kinds are told apart, in this order:
//!
//! 1. Megatron's has an `.idx` beside it, which states the tokens' width.
//! 2. NumPy's starts with a header that states their type and shape.
//! 3. llm.c's starts with a header: a magic number, a version and the number of tokens.
//! 4. nanoGPT's and OLMo's are nothing but tokens. nanoGPT's `.bin` has 16 bits to a token, and OLMo's
//!    `.npy`, which is no NumPy file, has 16 or 32.

use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::files::{lower_case_name, sibling};
use super::mapped;
use super::megatron::{self, TokenWidth};
use super::numpy;
use super::read_options::ReadOptions;
use crate::config::DataFormat;
use crate::reading::Reading;
use crate::{Error, Result};

const LLM_C_HEADER_BYTES: u64 = 1024;
const LLM_C_MAGIC_16_BITS: u32 = 20_240_520;
const LLM_C_MAGIC_32_BITS: u32 = 20_240_801;

/// How much of a bare file is looked at to tell the width of its ids.
const SNIFFED_BYTES: usize = 64 << 10;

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
    pub(super) fn open(path: PathBuf, options: &ReadOptions) -> Result<Self> {
        let map = mapped::map(&path)?;
        let encoding = detect_encoding(&path, &map, options)?;

        let bytes = map.len() as u64;
        let token_bytes = encoding.width.bytes();
        if !(bytes - encoding.header_bytes).is_multiple_of(token_bytes) {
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

    pub(super) fn bits_per_token(&self) -> u64 {
        8 * self.encoding.width.bytes()
    }

    /// Appends the `len` tokens from position `start` on to `out`.
    pub(super) fn read(&self, start: u64, len: usize, out: &mut Vec<u32>) {
        let token_bytes = self.encoding.width.bytes();
        let offset = self.encoding.header_bytes + start * token_bytes;
        let bytes = mapped::window(&self.map, offset as usize, len * token_bytes as usize);

        match self.encoding.width {
            TokenWidth::Bits8 => out.extend(bytes.iter().map(|&id| u32::from(id))),
            TokenWidth::Bits64 => {
                // An id that does not fit is outside any vocabulary, and is refused as such.
                let (tokens, _) = bytes.as_chunks();
                out.extend(
                    tokens
                        .iter()
                        .map(|&id| u32::try_from(u64::from_le_bytes(id)).unwrap_or(u32::MAX)),
                );
            }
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
fn detect_encoding(path: &Path, contents: &[u8], options: &ReadOptions) -> Result<Encoding> {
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

    if contents.starts_with(numpy::MAGIC) && options.reading == Reading::Current {
        let array = numpy::read_header(path, contents)?;
        let token_bytes = array.len.saturating_mul(array.width.bytes());
        check_size(token_bytes.saturating_add(array.header_bytes), "header")?;
        return Ok(Encoding {
            header_bytes: array.header_bytes,
            width: array.width,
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
        _ => {
            return Ok(Encoding {
                header_bytes: 0,
                width: width_of_bare_file(path, contents, options)?,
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

fn width_of_bare_file(path: &Path, contents: &[u8], options: &ReadOptions) -> Result<TokenWidth> {
    match options.format {
        Some(DataFormat::Uint16) => return Ok(TokenWidth::Bits16),
        Some(DataFormat::Uint32) => return Ok(TokenWidth::Bits32),
        Some(DataFormat::Uint64) => return Ok(TokenWidth::Bits64),
        _ if options.reading == Reading::First => return Ok(TokenWidth::Bits16),
        _ => {}
    }

    let width = apparent_width(contents);
    if width == TokenWidth::Bits16 || lower_case_name(path).ends_with(".npy") {
        return Ok(width);
    }
    let bits = 8 * width.bytes();
    Err(Error::Input(format!(
        "{} has no header or index, and looks like {bits}-bit ids, where a bare .bin usually has \
         16-bit ones; state which with --format uint{bits} or --format uint16 (the key data.format)",
        path.display()
    )))
}

/// The width that the start of a bare file suggests. Read as 16-bit words, wider ids show as a
/// pattern: one word with the id's low bits, and then words that are zero or nearly so.
fn apparent_width(contents: &[u8]) -> TokenWidth {
    let (words, _) = contents[..contents.len().min(SNIFFED_BYTES)].as_chunks();
    let largest_word = |first: usize, step: usize| {
        let chosen = words.iter().skip(first).step_by(step);
        chosen
            .map(|&word| u16::from_le_bytes(word))
            .max()
            .unwrap_or(0)
    };

    // The high word of an id below a million is below 16, and only a large vocabulary has any.
    let largest_low = largest_word(0, 2);
    let largest_high = if largest_low > 4096 { 15 } else { 0 };
    let is_wide = words.len() >= 16 && largest_low > 0 && largest_word(1, 2) <= largest_high;
    if !is_wide || !contents.len().is_multiple_of(4) {
        TokenWidth::Bits16
    } else if largest_word(2, 4) == 0 && contents.len().is_multiple_of(8) {
        TokenWidth::Bits64
    } else {
        TokenWidth::Bits32
    }
}

fn damaged(path: &Path, problem: &str) -> Error {
    Error::Input(format!(
        "{} {problem}; copy or make it again",
        path.display()
    ))
}
