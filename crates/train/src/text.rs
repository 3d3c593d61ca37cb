//! Text files as people save them. Every text file that a user writes is read through here.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::{Error, Result};

/// The limit on a file of settings, such as a run's TOML or a `config.json`.
pub(crate) const LARGEST_SETTINGS: u64 = 16 << 20;

/// Whether a file starts like binary data: with a zero byte, and no mark that makes it UTF-16.
pub(crate) fn is_binary(path: &Path) -> Result<bool> {
    let start = read_up_to(path, 8192)?;
    Ok(Encoding::for_bom(&start).is_none() && start.contains(&0))
}

pub(crate) fn read_settings(path: &Path) -> Result<String> {
    read(path, LARGEST_SETTINGS, "check that it is the right file")
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and CRLF becomes LF.
///
/// A file of more than `limit` bytes is refused with `remedy`.
pub(crate) fn read(path: &Path, limit: u64, remedy: &str) -> Result<String> {
    let too_large =
        || Error::Input(format!("{} is larger than the limit of {} MiB; {remedy}", path.display(), limit >> 20));
    if path.metadata().map_err(Error::unreadable(path))?.len() > limit {
        return Err(too_large());
    }
    // A pipe has no length to check beforehand.
    let bytes = read_up_to(path, limit + 1)?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    decode(bytes, &path.display().to_string())
}

/// What [`read`] makes of a file's bytes.
pub(crate) fn decode(bytes: Vec<u8>, origin: &str) -> Result<String> {
    let text = to_utf8(bytes).map_err(|problem| Error::Input(format!("{origin}{problem}; save it as UTF-8 text")))?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

fn read_up_to(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)).map_err(Error::unreadable(path))?;
    Ok(bytes)
}

fn to_utf8(mut bytes: Vec<u8>) -> Result<String, String> {
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    bytes.drain(..mark);
    if encoding != UTF_8 {
        let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes);
        bytes = text.ok_or_else(|| format!(" is not valid {}", encoding.name()))?.into_owned().into_bytes();
    }
    let line_at = |bytes: &[u8], at: usize| 1 + bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
    if let Some(at) = bytes.iter().position(|&byte| byte == 0) {
        return Err(format!(
            ", line {}, has a zero byte, so it is binary or UTF-16 without a byte-order mark",
            line_at(&bytes, at)
        ));
    }
    match std::str::from_utf8(&bytes) {
        // A corpus cut by its size in bytes may end inside a character.
        Err(error) if error.error_len().is_none() => bytes.truncate(error.valid_up_to()),
        Err(error) => return Err(format!(", line {}, is not valid UTF-8", line_at(&bytes, error.valid_up_to()))),
        Ok(_) => {}
    }
    String::from_utf8(bytes).map_err(|error| format!(": {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_settings(file.path())
    }

    #[test]
    fn marks_line_ends_and_utf16_give_the_clean_text() {
        let units = || "\u{feff}é 🦀\r\nb".encode_utf16();
        let (little, big): (Vec<u8>, Vec<u8>) =
            (units().flat_map(u16::to_le_bytes).collect(), units().flat_map(u16::to_be_bytes).collect());
        for bytes in ["é 🦀\nb".as_bytes(), "\u{feff}é 🦀\r\nb".as_bytes(), &little, &big, &"é 🦀\nbé".as_bytes()[..10]]
        {
            assert_eq!(read_bytes(bytes).unwrap(), "é 🦀\nb");
        }
    }

    #[test]
    fn other_encodings_are_refused_by_line() {
        assert!(read_bytes(b"a\nb\ncaf\xe9 au lait").unwrap_err().to_string().contains("line 3, is not valid UTF-8"));
        assert!(read_bytes(b"a\0b\0").unwrap_err().to_string().contains("line 1, has a zero byte"));
    }
}
