//! Tokenizes documents into a token file, on all cores.
//!
//! Each document becomes the tokenizer's start tokens, the ids of its text, and the end-of-text
//! token. The pieces of [`super::documents`] are tokenized in parallel and written in order, so the
//! file does not depend on the number of threads.

use super::documents::{Piece, PieceReader};
use super::files::DataFile;
use super::megatron::MegatronWriter;
use super::meter::{Meter, Watch};
use super::parallel_map::map_in_order;
use super::read_options::ReadOptions;
use super::{records, shapes};
use crate::progress::say;
use crate::{Result, Tokenizer};

/// A tokenizer, and the tokens that go around each document.
pub(super) struct DocumentEncoder<'a> {
    tokenizer: &'a Tokenizer,
    start_tokens: Vec<u32>,
    /// Ends with `end_of_text`, if there is one.
    end_tokens: Vec<u32>,
    pub end_of_text: Option<u32>,
}

struct EncodedPiece {
    tokens: Vec<u32>,
    ends_document: bool,
}

impl<'a> DocumentEncoder<'a> {
    /// `end_of_text` is the user's choice of that token, as its text or its id.
    pub(super) fn new(tokenizer: &'a Tokenizer, end_of_text: Option<&str>) -> Result<Self> {
        let (start_tokens, mut end_tokens) = tokenizer.frame()?;
        let end_of_text = tokenizer.end_of_text(end_of_text)?;

        // Some tokenizers append the end-of-text token themselves.
        if let Some(token) = end_of_text
            && end_tokens.last() != Some(&token)
        {
            end_tokens.push(token);
        }
        Ok(Self {
            tokenizer,
            start_tokens,
            end_tokens,
            end_of_text,
        })
    }

    /// A warning for the log if no token separates documents. Bytes are not expected to have one.
    pub(super) fn note(&self) -> Option<String> {
        if self.end_of_text.is_some() || self.tokenizer.is_bytes() {
            return None;
        }
        let warning = "warning: the tokenizer has no end-of-text token, so only a newline parts \
                       documents; name one with --end-of-text";
        Some(warning.into())
    }

    /// Tokenizes the documents of `files` into `writer`.
    pub(super) fn write(
        &self,
        files: &[DataFile],
        options: &ReadOptions,
        writer: &mut MegatronWriter,
        watch: &Watch,
    ) -> Result<()> {
        let meter = Meter::default();
        let mut update_progress = meter.progress_updater(files, watch);
        let mut pieces = PieceReader::new(files, options, self.tokenizer, meter);

        // Reading one piece ahead tells whether another document follows.
        let mut upcoming = pieces.next()?;
        let next_piece = || {
            let Some(mut piece) = upcoming.take() else {
                return Ok(None);
            };
            upcoming = pieces.next()?;

            // With no end-of-text token, a document's last word would run into the next document.
            let needs_separator = self.end_of_text.is_none() && piece.is_last && upcoming.is_some();
            if needs_separator && !piece.text.ends_with('\n') {
                piece.text.push('\n');
            }
            update_progress()?;
            Ok(Some(piece))
        };
        let write_piece = |piece: EncodedPiece| {
            writer.extend(&piece.tokens)?;
            if piece.ends_document {
                writer.end_document()?;
            }
            Ok(())
        };
        map_in_order(
            next_piece,
            |piece| piece.text.len(),
            |piece| self.encode(&piece),
            write_piece,
        )?;

        if watch.is_shown && pieces.empty_documents > 0 && writer.token_count > 0 {
            say(&format!(
                "left out {} document(s) that are empty or null",
                pieces.empty_documents
            ));
        }
        Ok(())
    }

    fn encode(&self, piece: &Piece) -> Result<EncodedPiece> {
        let ids = self.tokenizer.encode(&piece.text)?;
        // The previous piece has already written the context's tokens.
        let own_ids = ids.get(piece.context_tokens..).unwrap_or_default();

        let start: &[u32] = if piece.is_first {
            &self.start_tokens
        } else {
            &[]
        };
        let end: &[u32] = if piece.is_last { &self.end_tokens } else { &[] };
        Ok(EncodedPiece {
            tokens: [start, own_ids, end].concat(),
            ends_document: piece.is_last,
        })
    }
}

/// Copies the `input_ids` of the records in `files` into `writer`. No token is added to them.
pub(super) fn copy_ids(
    files: &[DataFile],
    options: &ReadOptions,
    vocab_size: usize,
    writer: &mut MegatronWriter,
    watch: &Watch,
) -> Result<()> {
    let meter = Meter::default();
    let mut update_progress = meter.progress_updater(files, watch);
    for record in records::open_all(files, &shapes::KNOWN_FIELDS, options.reading, &meter) {
        writer.extend(&shapes::token_ids(&record?, vocab_size)?)?;
        writer.end_document()?;
        update_progress()?;
    }
    Ok(())
}
