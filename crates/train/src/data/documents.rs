//! The documents of some files, in pieces that can be tokenized apart and still give the ids of the whole.

use super::files::{DataFile, Format};
use super::meter::Meter;
use super::records::{self, Records};
use crate::text::TextReader;
use crate::{Error, Result, Tokenizer};

/// A tokenizer needs about a hundred times a text's size, and is fastest while that fits the processor's cache.
const PIECE: usize = 8 << 10;
/// The longest stretch that may have no place to cut it.
const LONGEST_PIECE: usize = 8 << 20;
/// How far, on each side of a cut, a tokenizer is shown the text to see whether the cut changes a token.
const CONTEXT: usize = 64;

pub(super) struct Piece {
    /// With the end of the piece before in front, so that the tokenizer does not take it for the start of a text.
    pub text: String,
    /// The number of tokens in that context.
    pub context_tokens: usize,
    pub is_first: bool,
    pub is_last: bool,
}

/// A document that is being cut.
struct Document {
    text: String,
    /// Where the next piece's context starts, and where the piece itself does.
    context: usize,
    start: usize,
    context_tokens: usize,
    /// The rest of a text file.
    rest: Option<TextReader>,
    origin: String,
}

pub(super) struct Pieces<'a> {
    files: std::slice::Iter<'a, DataFile>,
    field: &'a str,
    tokenizer: &'a Tokenizer,
    meter: Meter,
    records: Option<Records>,
    document: Option<Document>,
    /// Documents that were empty or null.
    pub empty: u64,
}

impl<'a> Pieces<'a> {
    pub(super) fn new(
        files: &'a [DataFile],
        field: &'a str,
        tokenizer: &'a Tokenizer,
        meter: Meter,
    ) -> Self {
        Self {
            files: files.iter(),
            field,
            tokenizer,
            meter,
            records: None,
            document: None,
            empty: 0,
        }
    }

    /// Empty documents give no piece.
    pub(super) fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            let is_first = self.document.is_none();
            let document = if is_first {
                self.next_document()?
            } else {
                self.document.take()
            };
            let Some(mut document) = document else {
                return Ok(None);
            };
            let cut = document.find_cut(self.tokenizer)?;
            let end = cut.map_or(document.text.len(), |(at, _)| at);
            let (text, context_tokens) = (
                document.text[document.context..end].to_owned(),
                document.context_tokens,
            );
            if let Some((at, context_tokens)) = cut {
                let context = document.context_before(at);
                self.document = Some(Document {
                    context,
                    start: at,
                    context_tokens,
                    ..document
                });
            }
            if !text.is_empty() {
                return Ok(Some(Piece {
                    text,
                    context_tokens,
                    is_first,
                    is_last: cut.is_none(),
                }));
            }
            self.empty += 1;
        }
    }

    fn next_document(&mut self) -> Result<Option<Document>> {
        let document = |text, rest, origin| Document {
            text,
            context: 0,
            start: 0,
            context_tokens: 0,
            rest,
            origin,
        };
        loop {
            if let Some(record) = self.records.as_mut().and_then(Iterator::next).transpose()? {
                return Ok(Some(document(
                    record.text(self.field)?,
                    None,
                    record.origin(),
                )));
            }
            self.records = None;
            let Some(file) = self.files.next() else {
                return Ok(None);
            };
            if file.format == Format::Text {
                let rest = Some(self.meter.open_text(&file.path)?);
                return Ok(Some(document(
                    String::new(),
                    rest,
                    file.path.display().to_string(),
                )));
            }
            self.records = Some(records::open(file, &[self.field], &self.meter)?);
        }
    }
}

impl Document {
    /// The next place to cut and the tokens in the context before it, or `None` if the rest is one piece.
    fn find_cut(&mut self, tokenizer: &Tokenizer) -> Result<Option<(usize, usize)>> {
        for distance in (PIECE..LONGEST_PIECE).step_by(CONTEXT) {
            if !self.has(distance + 3 * CONTEXT)? {
                return Ok(None);
            }
            let from = self.text.floor_char_boundary(self.start + distance);
            let near = &self.text[from..self.text.ceil_char_boundary(from + CONTEXT)];
            let mut pairs = near.chars().zip(near.char_indices().skip(1));
            // Tokenizers fall back into step at the end of a word, wherever the context began.
            let word_end = pairs.find(|&(before, (_, after))| {
                tokenizer.is_bytes() || (before.is_alphanumeric() && !after.is_alphanumeric())
            });
            let Some(at) = word_end.map(|(_, (offset, _))| from + offset) else {
                continue;
            };
            let context = self.context_before(at);
            let alone = tokenizer.encode(&self.text[context..at])?;
            if tokenizer
                .encode(&self.text[context..self.text.ceil_char_boundary(at + CONTEXT)])?
                .starts_with(&alone)
            {
                return Ok(Some((at, alone.len())));
            }
        }
        Err(Error::Input(format!(
            "{} has a stretch longer than the limit of {} MiB in which no word ends; break it into lines",
            self.origin,
            LONGEST_PIECE >> 20
        )))
    }

    fn context_before(&self, at: usize) -> usize {
        self.text.floor_char_boundary(at - CONTEXT)
    }

    /// Reads on until `len` bytes follow the start, if the document has them.
    fn has(&mut self, len: usize) -> Result<bool> {
        while self.text.len() < self.start + len {
            let Some(rest) = &mut self.rest else {
                return Ok(false);
            };
            self.text.drain(..self.context);
            self.start -= std::mem::take(&mut self.context);
            if !rest.read_into(&mut self.text)? {
                self.rest = None;
            }
        }
        Ok(true)
    }
}
