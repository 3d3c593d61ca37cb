//! Token files joined into one stream, and that stream cut into samples for next-token prediction.
//!
//! Sample `i` is tokens `i * seq_len` to `(i + 1) * seq_len` inclusive: `seq_len` inputs, and the
//! same tokens shifted by one as targets. A sample may span documents and files.

use std::ops::Range;
use std::sync::Arc;

use ashloom_core::Sample;
use xxhash_rust::xxh3::Xxh3;

use super::data_source::{DataSource, check_index, fingerprint_windows};
use super::split::Split;
use super::token_file::TokenFile;
use crate::{Error, Result};

/// A file, and the positions that its tokens have in the stream.
struct Segment {
    file: TokenFile,
    positions: Range<u64>,
}

#[derive(Clone)]
pub(super) struct TokenStream {
    segments: Arc<[Segment]>,
    /// The positions that this source serves: the whole stream, or one split.
    range: Range<u64>,
    seq_len: u64,
    vocab_size: usize,
    /// The token after which a new document starts.
    document_end: Option<u32>,
    /// Empty until [`TokenStream::split`] computes it.
    fingerprint: String,
}

impl TokenStream {
    pub(super) fn new(
        files: Vec<TokenFile>,
        seq_len: usize,
        vocab_size: usize,
        document_end: Option<u32>,
    ) -> Self {
        let mut segments = Vec::new();
        let mut total_tokens = 0;
        for file in files {
            let positions = total_tokens..total_tokens + file.token_count;
            total_tokens = positions.end;
            segments.push(Segment { file, positions });
        }

        Self {
            segments: segments.into(),
            range: 0..total_tokens,
            seq_len: seq_len as u64,
            vocab_size,
            document_end,
            fingerprint: String::new(),
        }
    }

    /// One split of the whole stream, which must hold at least one sample.
    ///
    /// Reading the fingerprint's windows also checks their ids, so data from another tokenizer is
    /// usually refused before the first step.
    pub(super) fn split(&self, split: Split, name: &str) -> Result<Self> {
        let mut stream = self.clone();
        stream.range = split.range(self.range.end);

        let count = stream.token_count();
        let needed = self.seq_len + 1;
        if count < needed {
            let what = split.describe(name);
            let remedy = split.remedy();
            return Err(Error::Input(format!(
                "{what} has {count} tokens, and one sample needs {needed}; {remedy} use a shorter \
                 --seq-len"
            )));
        }

        let mut hash = Xxh3::new();
        for window in fingerprint_windows(count) {
            let tokens = stream.read(window)?;
            let bytes: Vec<u8> = tokens.into_iter().flat_map(u32::to_le_bytes).collect();
            hash.update(&bytes);
        }
        stream.fingerprint = format!("{count} tokens with checksum {:016x}", hash.digest());
        Ok(stream)
    }

    fn token_count(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The tokens in `window`, which counts from the start of this split.
    fn read(&self, window: Range<u64>) -> Result<Vec<u32>> {
        let mut position = self.range.start + window.start;
        let end = self.range.start + window.end;

        let mut tokens = Vec::new();
        while position < end {
            let segment = self.segment_at(position);
            let start_in_file = position - segment.positions.start;
            let len = (end.min(segment.positions.end) - position) as usize;

            segment.file.read(start_in_file, len, &mut tokens);
            self.check_ids(&tokens[tokens.len() - len..], &segment.file, start_in_file)?;
            position += len as u64;
        }
        Ok(tokens)
    }

    fn segment_at(&self, position: u64) -> &Segment {
        let ends_before = |segment: &Segment| segment.positions.end <= position;
        &self.segments[self.segments.partition_point(ends_before)]
    }

    /// Refuses ids that the model has no embedding for. `tokens` were read at `start` in `file`.
    fn check_ids(&self, tokens: &[u32], file: &TokenFile, start: u64) -> Result<()> {
        for (position, &token) in (start..).zip(tokens) {
            if token as usize >= self.vocab_size {
                return Err(Error::Input(format!(
                    "{} holds token id {token}, outside the model's vocabulary of {}, at position \
                     {position}; use data made with this model's tokenizer, or for fresh weights \
                     raise model.vocab_size",
                    file.path.display(),
                    self.vocab_size
                )));
            }
        }
        Ok(())
    }
}

impl DataSource for TokenStream {
    fn count(&self) -> u64 {
        // The last sample needs one more token, as its last target.
        (self.token_count() - 1) / self.seq_len
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        check_index(self, index)?;
        let start = index * self.seq_len;
        let tokens = self.read(start..start + self.seq_len + 1)?;

        let mut sample = Sample::next_token(&tokens);
        if let Some(document_end) = self.document_end {
            sample.documents = Some(document_ids(&sample.inputs, document_end));
        }
        Ok(sample)
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }
}

/// The number of each token's document, from 0. An end token belongs to the document that it ends.
fn document_ids(tokens: &[u32], document_end: u32) -> Vec<u32> {
    let mut ids = Vec::with_capacity(tokens.len());
    let mut document = 0;
    for &token in tokens {
        ids.push(document);
        if token == document_end {
            document += 1;
        }
    }
    ids
}
