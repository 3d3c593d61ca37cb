//! Reads the documents of some files in pieces that can be tokenized apart.
//!
//! A document may be gigabytes long, and cutting it at just any byte would change the tokens around
//! the cut. Two rules make the pieces give the ids of the whole document:
//!
//! - A cut is made where a word ends, and only if the tokenizer gives the text before the cut the
//!   same ids with and without the text after it.
//! - A piece starts with the end of the previous piece as context, so that the tokenizer does not
//!   take the piece for the start of a text. The context's tokens are dropped afterwards.
//!
//! ```text
//! document   ...the quick brown fox jumps over the lazy dog...
//! piece n    ...the quick brown fox|
//! piece n+1               brown fox| jumps over the lazy dog...
//!                          context  cut
//! ```

use super::files::{DataFile, Format};
use super::meter::Meter;
use super::read_options::ReadOptions;
use super::records::{self, Records};
use crate::reading::Reading;
use crate::text::TextReader;
use crate::{Error, Result, Tokenizer};

/// The size of piece to aim for. A tokenizer needs about a hundred times a text's size in memory,
/// and is fastest while that fits the processor's cache.
const PIECE_BYTES: usize = 8 << 10;
/// The longest stretch of text that may have no place to cut it.
const MAX_PIECE_BYTES: usize = 8 << 20;
/// How much text on each side of a cut the tokenizer is shown, to see whether a token changes.
const CONTEXT_BYTES: usize = 64;

pub(super) struct Piece {
    /// The context, and then the piece's own text. A document's first piece has no context.
    pub text: String,
    /// The number of tokens in the context.
    pub context_tokens: usize,
    pub is_first: bool,
    pub is_last: bool,
}

pub(super) struct PieceReader<'a> {
    files: std::slice::Iter<'a, DataFile>,
    options: &'a ReadOptions,
    tokenizer: &'a Tokenizer,
    meter: Meter,
    /// The rest of the current file, if it is a file of records.
    records: Option<Records>,
    /// The rest of the current document, if its last piece is still to come.
    document: Option<Document>,
    /// The number of documents so far that were empty or null.
    pub empty_documents: u64,
}

impl<'a> PieceReader<'a> {
    pub(super) fn new(
        files: &'a [DataFile],
        options: &'a ReadOptions,
        tokenizer: &'a Tokenizer,
        meter: Meter,
    ) -> Self {
        Self {
            files: files.iter(),
            options,
            tokenizer,
            meter,
            records: None,
            document: None,
            empty_documents: 0,
        }
    }

    /// The next piece, or `None` after the last file. An empty document gives no piece.
    pub(super) fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            if self.document.is_none() {
                self.document = self.next_document()?;
            }
            let Some(document) = &mut self.document else {
                return Ok(None);
            };

            let piece = document.next_piece(self.tokenizer)?;
            if piece.is_last {
                self.document = None;
            }
            if !piece.text.is_empty() {
                return Ok(Some(piece));
            }
            self.empty_documents += 1;
        }
    }

    /// The next record's text, or the next file of plain text.
    fn next_document(&mut self) -> Result<Option<Document>> {
        loop {
            if let Some(records) = &mut self.records
                && let Some(record) = records.next()
            {
                let record = record?;
                let text = record.text(self.options.text_field())?;
                return Ok(Some(Document::new(text, None, record.origin())));
            }
            self.records = None;

            let Some(file) = self.files.next() else {
                return Ok(None);
            };
            if file.format == Format::Text {
                return self.open_text(file).map(Some);
            }
            let fields = [self.options.text_field()];
            self.records = Some(records::open(
                file,
                &fields,
                self.options.reading,
                &self.meter,
            )?);
        }
    }

    /// A file of plain text. One that holds records under another name is refused.
    fn open_text(&self, file: &DataFile) -> Result<Document> {
        let reader = self.meter.open_text(&file.path)?;
        let origin = file.path.display().to_string();
        let mut document = Document::new(String::new(), Some(reader), origin);

        if self.options.format.is_none() && self.options.reading == Reading::Current {
            document.read_ahead(PIECE_BYTES)?;
            if records::starts_like_records(&document.text) {
                return Err(Error::Input(format!(
                    "{}, line 1, looks like JSON and not like plain text; add --format json to read \
                     its records, or --format text to train on it as it is",
                    document.origin
                )));
            }
        }
        Ok(document)
    }
}

/// A document that is being cut into pieces.
struct Document {
    /// A record's whole text, or a window that slides over a text file.
    text: String,
    /// The part of a text file that is not in `text` yet.
    unread: Option<TextReader>,
    /// Where in `text` the next piece's context starts.
    context_start: usize,
    /// Where in `text` the next piece's own text starts.
    piece_start: usize,
    /// The number of tokens between those two places.
    context_tokens: usize,
    is_at_start: bool,
    /// What messages call the document.
    origin: String,
}

/// A place where a document can be cut without changing its tokens.
struct Cut {
    offset: usize,
    /// The number of tokens in the context before the cut.
    context_tokens: usize,
}

impl Document {
    fn new(text: String, unread: Option<TextReader>, origin: String) -> Self {
        Self {
            text,
            unread,
            context_start: 0,
            piece_start: 0,
            context_tokens: 0,
            is_at_start: true,
            origin,
        }
    }

    fn next_piece(&mut self, tokenizer: &Tokenizer) -> Result<Piece> {
        let cut = self.find_cut(tokenizer)?;
        let end = cut.as_ref().map_or(self.text.len(), |cut| cut.offset);
        let piece = Piece {
            text: self.text[self.context_start..end].to_owned(),
            context_tokens: self.context_tokens,
            is_first: self.is_at_start,
            is_last: cut.is_none(),
        };

        self.is_at_start = false;
        if let Some(cut) = cut {
            self.context_start = self.context_before(cut.offset);
            self.piece_start = cut.offset;
            self.context_tokens = cut.context_tokens;
        }
        Ok(piece)
    }

    /// The next place to cut, or `None` if the rest of the document is one piece.
    fn find_cut(&mut self, tokenizer: &Tokenizer) -> Result<Option<Cut>> {
        for distance in (PIECE_BYTES..MAX_PIECE_BYTES).step_by(CONTEXT_BYTES) {
            // The search for a word's end and the check of the cut both look beyond `distance`.
            if !self.read_ahead(distance + 3 * CONTEXT_BYTES)? {
                return Ok(None);
            }
            let Some(offset) = self.word_end_near(self.piece_start + distance, tokenizer) else {
                continue;
            };

            let start = self.context_before(offset);
            let end = self.text.ceil_char_boundary(offset + CONTEXT_BYTES);
            let ids_before_cut = tokenizer.encode(&self.text[start..offset])?;
            let ids_across_cut = tokenizer.encode(&self.text[start..end])?;
            if ids_across_cut.starts_with(&ids_before_cut) {
                return Ok(Some(Cut {
                    offset,
                    context_tokens: ids_before_cut.len(),
                }));
            }
        }
        Err(Error::Input(format!(
            "{} has a stretch longer than the limit of {} MiB in which no word ends; break it into \
             lines",
            self.origin,
            MAX_PIECE_BYTES >> 20
        )))
    }

    /// The first end of a word in the `CONTEXT_BYTES` after `offset`.
    ///
    /// Tokenizers fall back into step at the end of a word, wherever the context began. The byte
    /// tokenizer is always in step, so for it the end of any character will do.
    fn word_end_near(&self, offset: usize, tokenizer: &Tokenizer) -> Option<usize> {
        let start = self.text.floor_char_boundary(offset);
        let end = self.text.ceil_char_boundary(start + CONTEXT_BYTES);

        let mut characters = self.text[start..end].char_indices();
        let (_, mut previous) = characters.next()?;
        for (index, character) in characters {
            let ends_word = previous.is_alphanumeric() && !character.is_alphanumeric();
            if ends_word || tokenizer.is_bytes() {
                return Some(start + index);
            }
            previous = character;
        }
        None
    }

    /// Where the context of a cut at `offset` starts.
    fn context_before(&self, offset: usize) -> usize {
        self.text.floor_char_boundary(offset - CONTEXT_BYTES)
    }

    /// Reads on until `len` bytes follow the piece's start. Returns false if the document ends
    /// before that.
    fn read_ahead(&mut self, len: usize) -> Result<bool> {
        while self.text.len() < self.piece_start + len {
            let Some(unread) = &mut self.unread else {
                return Ok(false);
            };

            // Slide the window: the text before the context is no longer needed.
            self.text.drain(..self.context_start);
            self.piece_start -= self.context_start;
            self.context_start = 0;

            if !unread.read_into(&mut self.text)? {
                self.unread = None;
            }
        }
        Ok(true)
    }
}
