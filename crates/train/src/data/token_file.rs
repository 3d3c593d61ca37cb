//! A `.bin` of little-endian token ids: nanoGPT's, llm.c's or Megatron's, each read as one stream.

use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::files::sibling;
use super::{mapped, megatron};
use crate::{Error, Result};

const LLM_C_HEADER: u64 = 1024;

pub(super) struct TokenFile {
    pub path: PathBuf,
    map: Mmap,
    offset: u64,
    token_bytes: u64,
    pub count: u64,
}

impl TokenFile {
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let map = mapped::map(&path)?;
        let broken = |path: &Path, problem: String| {
            Error::Input(format!(
                "{} {problem}; copy or make it again",
                path.display()
            ))
        };
        let header: Vec<_> = map
            .as_chunks()
            .0
            .iter()
            .take(3)
            .map(|word| u32::from_le_bytes(*word))
            .collect();
        let (offset, token_bytes, stated) = match (sibling(&path, "idx"), header.as_slice()) {
            (Some(index), _) => {
                let (token_bytes, bytes) = megatron::read_index(&index)
                    .map_err(|error| broken(&index, format!("is no Megatron index: {error}")))?;
                (0, token_bytes, Some((bytes, "index")))
            }
            (None, &[20_240_520, 1, count] | &[20_240_801, 7, count]) => {
                let token_bytes = if header[1] == 1 { 2 } else { 4 };
                (
                    LLM_C_HEADER,
                    token_bytes,
                    Some((LLM_C_HEADER + token_bytes * u64::from(count), "header")),
                )
            }
            (None, &[20_240_520 | 20_240_801, version, _]) => {
                return Err(broken(
                    &path,
                    format!("has an llm.c header of the unknown version {version}"),
                ));
            }
            (None, _) => (0, 2, None),
        };
        let bytes = map.len() as u64;
        if let Some((expected, source)) = stated.filter(|&(expected, _)| expected != bytes) {
            return Err(broken(
                &path,
                format!("has {bytes} bytes, and not the {expected} that its {source} states"),
            ));
        }
        if !bytes.is_multiple_of(token_bytes) {
            return Err(broken(
                &path,
                format!("has {bytes} bytes, which is no whole number of {token_bytes}-byte tokens"),
            ));
        }
        Ok(Self {
            path,
            map,
            offset,
            token_bytes,
            count: (bytes - offset) / token_bytes,
        })
    }

    pub(super) fn read(&self, start: u64, len: usize, out: &mut Vec<u32>) {
        let bytes = mapped::window(
            &self.map,
            (self.offset + start * self.token_bytes) as usize,
            len * self.token_bytes as usize,
        );
        match self.token_bytes {
            2 => out.extend(
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|token| u32::from(u16::from_le_bytes(*token))),
            ),
            _ => out.extend(
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|token| u32::from_le_bytes(*token)),
            ),
        }
    }
}
