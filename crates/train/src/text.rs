//! Text files as people save them. Every text file that a user writes is read through here.
//!
//! A file is UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and CRLF becomes LF, so
//! the same text gives the same tokens whichever system saved it. Any other encoding is refused
//! with its line, and never guessed at.

use std::fs::File;
use std::io::{BufRead, Cursor, ErrorKind, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::compression::{ByteStream, decompress};
use crate::{Error, Result};

/// The limit on a file of settings, such as a run's TOML or a `config.json`.
pub(crate) const LARGEST_SETTINGS: u64 = 16 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// How much of a file is looked at to tell text from binary data.
const SNIFFED_BYTES: u64 = 8192;

/// Decodes a stream of bytes a chunk at a time.
pub(crate) struct TextReader {
    bytes: ByteStream,
    /// Starts as UTF-8, and switches to UTF-16 if it meets that byte-order mark.
    decoder: Decoder,
    /// What messages call the file.
    origin: String,
    line_number: usize,
    /// Whether the last chunk ended in a carriage return, which is held back because it may be half
    /// of a CRLF.
    has_pending_return: bool,
}

impl TextReader {
    /// A reader that also undoes gzip and zstd, which it knows by their first bytes.
    pub(crate) fn decompressing(bytes: impl Read + Send + 'static, path: &Path) -> Result<Self> {
        let bytes = decompress(bytes).map_err(Error::unreadable(path))?;
        Ok(Self::new(bytes, path.display().to_string()))
    }

    fn new(bytes: ByteStream, origin: String) -> Self {
        Self {
            bytes,
            decoder: UTF_8.new_decoder(),
            origin,
            line_number: 1,
            has_pending_return: false,
        }
    }

    /// Appends the next chunk to `text`, or returns false at the end.
    ///
    /// A last character that is incomplete is dropped, since a corpus may have been cut by its size
    /// in bytes.
    pub(crate) fn read_into(&mut self, text: &mut String) -> Result<bool> {
        let bytes = match self.bytes.fill_buf() {
            Ok(bytes) => &bytes[..bytes.len().min(CHUNK_BYTES)],
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(true),
            Err(error) => {
                return Err(Error::Input(format!(
                    "{}, near line {}, cannot be read ({error}); if it is damaged or cut short, \
                     copy it again",
                    self.origin, self.line_number
                )));
            }
        };

        // The decoder writes only into spare capacity, so reserve enough for the worst case.
        let mut chunk = String::with_capacity(3 * bytes.len() + 16);
        if self.has_pending_return {
            chunk.push('\r');
            self.has_pending_return = false;
        }
        if bytes.is_empty() {
            text.push_str(&chunk);
            return Ok(!chunk.is_empty());
        }

        let (result, bytes_read) = self
            .decoder
            .decode_to_string_without_replacement(bytes, &mut chunk, false);
        self.bytes.consume(bytes_read);

        if let Some(zero) = chunk.find('\0') {
            self.line_number += count_newlines(&chunk[..zero]);
            return Err(self
                .not_text("has a zero byte, so it is binary or UTF-16 without a byte-order mark"));
        }
        // The decoder stops at a malformed byte, so the chunk ends on the line to report.
        self.line_number += count_newlines(&chunk);
        if let DecoderResult::Malformed(..) = result {
            let encoding = self.decoder.encoding().name();
            return Err(self.not_text(&format!("is not valid {encoding}")));
        }

        if chunk.ends_with('\r') {
            chunk.pop();
            self.has_pending_return = true;
        }
        push_with_lf_line_ends(text, &chunk);
        Ok(true)
    }

    fn not_text(&self, problem: &str) -> Error {
        Error::Input(format!(
            "{}, line {}, {problem}; save it as UTF-8 text",
            self.origin, self.line_number
        ))
    }
}

/// `text` with escapes such as `\u{1b}` in place of the characters that would steer a terminal or reorder its lines.
/// Line ends and tabs stay.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let changes_direction =
            matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if changes_direction || (character.is_control() && !matches!(character, '\n' | '\t')) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

fn count_newlines(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

fn push_with_lf_line_ends(text: &mut String, chunk: &str) {
    for (index, line) in chunk.split("\r\n").enumerate() {
        if index > 0 {
            text.push('\n');
        }
        text.push_str(line);
    }
}

/// Whether a file, once decompressed, starts like binary data rather than text in any encoding.
pub(crate) fn is_binary(path: &Path) -> Result<bool> {
    let bytes = File::open(path)
        .and_then(decompress)
        .map_err(Error::unreadable(path))?;
    let mut start = Vec::new();
    // Damage to a compressed file is reported when the file is read in earnest.
    let _ = bytes.take(SNIFFED_BYTES).read_to_end(&mut start);

    // UTF-16 is full of zero bytes, and is still text.
    if Encoding::for_bom(&start).is_some() {
        return Ok(false);
    }
    let is_utf8 = match std::str::from_utf8(&start) {
        Ok(_) => true,
        // An error with no length is a character that the end of the sample cut in two.
        Err(error) => error.error_len().is_none(),
    };
    let has_control_bytes = start.iter().any(|byte| matches!(byte, 1..=8 | 14..=26));
    Ok(start.contains(&0) || (has_control_bytes && !is_utf8))
}

/// The whole text of a file of settings.
pub(crate) fn read_settings(path: &Path) -> Result<String> {
    read(path, LARGEST_SETTINGS, "check that it is the right file")
}

/// A whole file's text. A file of more than `limit` bytes is refused with `remedy`.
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

    // A pipe has no length to check beforehand, so the read is limited too.
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(Error::unreadable(path))?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    decode(bytes, &path.display().to_string())
}

/// The text in a whole file's bytes. `origin` is what messages call the file.
pub(crate) fn decode(bytes: Vec<u8>, origin: &str) -> Result<String> {
    let mut reader = TextReader::new(Box::new(Cursor::new(bytes)), origin.to_owned());
    let mut text = String::new();
    while reader.read_into(&mut text)? {}
    Ok(text)
}

/// `text`, or its first `most` characters and an ellipsis.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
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
        let little: Vec<u8> = units().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = units().flat_map(u16::to_be_bytes).collect();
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
        for padding in CHUNK_BYTES - 5..=CHUNK_BYTES {
            let start = "a".repeat(padding);
            assert_eq!(
                read_bytes(format!("{start}\r\n🦀\r").as_bytes()).unwrap(),
                format!("{start}\n🦀\r")
            );
        }
    }

    #[test]
    fn other_encodings_are_refused_by_line() {
        let message = |bytes: &[u8]| read_bytes(bytes).unwrap_err().to_string();
        assert!(message(b"a\nb\ncaf\xe9 au lait").contains("line 3, is not valid UTF-8"));
        assert!(message(b"a\0b\0").contains("line 1, has a zero byte"));
    }
}
