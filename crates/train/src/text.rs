//! Text files as people save them. Every text file that a user writes is read through here.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, ErrorKind, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::{Error, Result};

/// The limit on a file of settings, such as a run's TOML or a `config.json`.
pub(crate) const LARGEST_SETTINGS: u64 = 16 << 20;
const CHUNK: usize = 64 << 10;

type Bytes = Box<dyn BufRead + Send>;

/// Reads UTF-8, or UTF-16 with a byte-order mark, a chunk at a time. The mark is dropped, and CRLF becomes LF.
pub(crate) struct TextReader {
    bytes: Bytes,
    decoder: Decoder,
    origin: String,
    line: usize,
    /// Whether the last chunk ended in a carriage return, which may be half of a line end.
    holds_return: bool,
}

impl TextReader {
    /// Also undoes gzip and zstd, which it knows by their first bytes.
    pub(crate) fn of_corpus(bytes: impl Read + Send + 'static, path: &Path) -> Result<Self> {
        Ok(Self::new(
            decompressed(bytes).map_err(Error::unreadable(path))?,
            path.display().to_string(),
        ))
    }

    fn new(bytes: Bytes, origin: String) -> Self {
        Self {
            bytes,
            decoder: UTF_8.new_decoder(),
            origin,
            line: 1,
            holds_return: false,
        }
    }

    /// Appends the next chunk to `text`, or returns false at the end.
    ///
    /// A last character that is incomplete is dropped, since a corpus may have been cut by its size in bytes.
    pub(crate) fn read_into(&mut self, text: &mut String) -> Result<bool> {
        let bytes = match self.bytes.fill_buf() {
            Ok(bytes) => &bytes[..bytes.len().min(CHUNK)],
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(true),
            Err(error) => {
                return Err(Error::Input(format!(
                    "{}, near line {}, cannot be read ({error}); if it is damaged or cut short, copy it again",
                    self.origin, self.line
                )));
            }
        };
        let mut chunk = String::with_capacity(3 * bytes.len() + 16);
        chunk.extend(std::mem::take(&mut self.holds_return).then_some('\r'));
        if bytes.is_empty() {
            *text += &chunk;
            return Ok(!chunk.is_empty());
        }
        let (result, read) = self
            .decoder
            .decode_to_string_without_replacement(bytes, &mut chunk, false);
        self.bytes.consume(read);
        let zero = chunk.find('\0');
        self.line += chunk[..zero.unwrap_or(chunk.len())]
            .bytes()
            .filter(|&byte| byte == b'\n')
            .count();
        let problem = match (zero, result) {
            (Some(_), _) => {
                "has a zero byte, so it is binary or UTF-16 without a byte-order mark".into()
            }
            (_, DecoderResult::Malformed(..)) => {
                format!("is not valid {}", self.decoder.encoding().name())
            }
            _ => {
                self.holds_return = chunk.ends_with('\r');
                text.extend(
                    chunk[..chunk.len() - usize::from(self.holds_return)]
                        .split_inclusive("\r\n")
                        .flat_map(|line| {
                            line.strip_suffix("\r\n")
                                .map_or([line, ""], |line| [line, "\n"])
                        }),
                );
                return Ok(true);
            }
        };
        Err(Error::Input(format!(
            "{}, line {}, {problem}; save it as UTF-8 text",
            self.origin, self.line
        )))
    }
}

fn decompressed(mut bytes: impl Read + Send + 'static) -> std::io::Result<Bytes> {
    let mut start = Vec::new();
    bytes.by_ref().take(4).read_to_end(&mut start)?;
    let all = BufReader::with_capacity(CHUNK, Cursor::new(start.clone()).chain(bytes));
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Box::new(BufReader::with_capacity(
            CHUNK,
            flate2::bufread::MultiGzDecoder::new(all),
        )),
        // The second is a skippable frame, with which parallel compressors begin.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            let mut decoder = zstd::Decoder::with_buffer(all)?;
            // Large corpora are often compressed with `--long=31`.
            decoder.window_log_max(31)?;
            Box::new(BufReader::with_capacity(CHUNK, decoder))
        }
        _ => Box::new(all),
    })
}

/// Whether a file, once decompressed, starts like binary data: with control bytes, and no mark that makes it UTF-16.
pub(crate) fn is_binary(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    let bytes = File::open(path)
        .and_then(decompressed)
        .map_err(Error::unreadable(path))?;
    // Damage to a compressed file is reported when it is read.
    let _ = bytes.take(8192).read_to_end(&mut start);
    let is_utf8 = !std::str::from_utf8(&start).is_err_and(|error| error.error_len().is_some());
    let has_controls = start.iter().any(|byte| matches!(byte, 1..=8 | 14..=26));
    Ok(Encoding::for_bom(&start).is_none() && (start.contains(&0) || (has_controls && !is_utf8)))
}

pub(crate) fn read_settings(path: &Path) -> Result<String> {
    read(path, LARGEST_SETTINGS, "check that it is the right file")
}

/// A whole file's text. One of more than `limit` bytes is refused with `remedy`.
pub(crate) fn read(path: &Path, limit: u64, remedy: &str) -> Result<String> {
    let too_large = || {
        Error::Input(format!(
            "{} is larger than the limit of {} MiB; {remedy}",
            path.display(),
            limit >> 20
        ))
    };
    if path.metadata().map_err(Error::unreadable(path))?.len() > limit {
        return Err(too_large());
    }
    // A pipe has no length to check beforehand.
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(Error::unreadable(path))?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    decode(bytes, &path.display().to_string())
}

/// What [`read`] makes of a file's bytes.
pub(crate) fn decode(bytes: Vec<u8>, origin: &str) -> Result<String> {
    let (mut reader, mut text) = (
        TextReader::new(Box::new(Cursor::new(bytes)), origin.to_owned()),
        String::new(),
    );
    while reader.read_into(&mut text)? {}
    Ok(text)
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
        let (little, big): (Vec<u8>, Vec<u8>) = (
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
        );
        for bytes in [
            "é 🦀\nb".as_bytes(),
            "\u{feff}é 🦀\r\nb".as_bytes(),
            &little,
            &big,
            &"é 🦀\nbé".as_bytes()[..10],
        ] {
            assert_eq!(read_bytes(bytes).unwrap(), "é 🦀\nb");
        }
    }

    #[test]
    fn a_line_end_or_character_may_straddle_two_reads() {
        for padding in CHUNK - 5..=CHUNK {
            let start = "a".repeat(padding);
            assert_eq!(
                read_bytes(format!("{start}\r\n🦀\r").as_bytes()).unwrap(),
                format!("{start}\n🦀\r")
            );
        }
    }

    #[test]
    fn other_encodings_are_refused_by_line() {
        assert!(
            read_bytes(b"a\nb\ncaf\xe9 au lait")
                .unwrap_err()
                .to_string()
                .contains("line 3, is not valid UTF-8")
        );
        assert!(
            read_bytes(b"a\0b\0")
                .unwrap_err()
                .to_string()
                .contains("line 1, has a zero byte")
        );
    }
}
