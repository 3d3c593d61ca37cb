//! A `.bin` of little-endian token ids: nanoGPT's, llm.c's or Megatron's, each read as one stream.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const LLM_C_HEADER: u64 = 1024;

/// The file is opened for each read, so a corpus of many files needs no more than one descriptor per rank.
pub(super) struct TokenFile {
    pub path: PathBuf,
    offset: u64,
    token_bytes: u64,
    pub count: u64,
}

fn read_start(path: &Path, len: u64) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(len).read_to_end(&mut start)).map_err(Error::unreadable(path))?;
    Ok(start)
}

impl TokenFile {
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let bytes = path.metadata().map_err(Error::unreadable(&path))?.len();
        let broken =
            |path: &Path, problem: String| Error::Input(format!("{} {problem}; copy or make it again", path.display()));
        let header: Vec<_> =
            read_start(&path, 12)?.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let index =
            ["idx", "IDX"].map(|extension| path.with_extension(extension)).into_iter().find(|index| index.exists());
        let (offset, token_bytes) = match (index, header.as_slice()) {
            (Some(index), _) => match read_start(&index, 18)?.strip_prefix(b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0") {
                Some([8]) => (0, 2),
                Some([4]) => (0, 4),
                _ => return Err(broken(&index, "is not a Megatron index of 16- or 32-bit tokens".into())),
            },
            (None, &[20_240_520, 1, count] | &[20_240_801, 7, count]) => {
                let token_bytes = if header[1] == 1 { 2 } else { 4 };
                if bytes != LLM_C_HEADER + token_bytes * u64::from(count) {
                    return Err(broken(
                        &path,
                        format!("has {bytes} bytes, which are not the {count} tokens that its header states"),
                    ));
                }
                (LLM_C_HEADER, token_bytes)
            }
            (None, _) => (0, 2),
        };
        if !bytes.is_multiple_of(token_bytes) {
            return Err(broken(
                &path,
                format!("has {bytes} bytes, which is no whole number of {token_bytes}-byte tokens"),
            ));
        }
        Ok(Self { path, offset, token_bytes, count: (bytes - offset) / token_bytes })
    }

    pub(super) fn read(&self, start: u64, len: usize, out: &mut Vec<u32>) -> Result<()> {
        let mut bytes = vec![0; len * self.token_bytes as usize];
        let read = File::open(&self.path).and_then(|mut file| {
            file.seek(SeekFrom::Start(self.offset + start * self.token_bytes))?;
            file.read_exact(&mut bytes)
        });
        read.map_err(Error::io("read", &self.path))?;
        match self.token_bytes {
            2 => out.extend(bytes.as_chunks().0.iter().map(|token| u32::from(u16::from_le_bytes(*token)))),
            _ => out.extend(bytes.as_chunks().0.iter().map(|token| u32::from_le_bytes(*token))),
        }
        Ok(())
    }
}
