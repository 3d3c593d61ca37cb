//! Token files as one stream, and that stream as samples.

use std::ops::Range;
use std::sync::Arc;

use ashloom_core::Sample;
use xxhash_rust::xxh3::Xxh3;

use super::token_file::TokenFile;
use super::{DataSource, Part, probes};
use crate::{Error, Result};

/// Sample `i` is tokens `i * seq_len` to `(i + 1) * seq_len` inclusive.
#[derive(Clone)]
pub(super) struct TokenStream {
    /// Each with the position of its end in the stream.
    files: Arc<[(u64, TokenFile)]>,
    range: Range<u64>,
    seq_len: u64,
    vocab_size: usize,
    /// The token after which a new document starts.
    document_end: Option<u32>,
    fingerprint: String,
}

impl TokenStream {
    pub(super) fn new(
        files: Vec<TokenFile>,
        seq_len: usize,
        vocab_size: usize,
        document_end: Option<u32>,
    ) -> Self {
        let mut end = 0;
        let with_end = |file: TokenFile| {
            end += file.count;
            (end, file)
        };
        let files = files.into_iter().map(with_end).collect();
        Self {
            files,
            range: 0..end,
            seq_len: seq_len as u64,
            vocab_size,
            document_end,
            fingerprint: String::new(),
        }
    }

    /// A part of the stream, which must hold a sample. Its probes are checked for ids that the model lacks.
    pub(super) fn part(&self, part: Part, name: &str) -> Result<Self> {
        let stream = Self {
            range: part.of(self.range.end),
            ..self.clone()
        };
        let count = stream.range.end - stream.range.start;
        if count <= self.seq_len {
            let ((what, remedy), needed) = (part.describe(name), self.seq_len + 1);
            return Err(Error::Input(format!(
                "{what} has {count} tokens, and one sample needs {needed}; {remedy} use a shorter --seq-len"
            )));
        }
        let mut hash = Xxh3::new();
        for window in probes(count) {
            hash.update(
                &stream
                    .read(window)?
                    .into_iter()
                    .flat_map(u32::to_le_bytes)
                    .collect::<Vec<_>>(),
            );
        }
        Ok(Self {
            fingerprint: format!("{count} tokens with checksum {:016x}", hash.digest()),
            ..stream
        })
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u32>> {
        let (mut at, end, mut tokens) = (
            self.range.start + range.start,
            self.range.start + range.end,
            Vec::new(),
        );
        while at < end {
            let (file_end, file) = &self.files[self.files.partition_point(|(end, _)| *end <= at)];
            let (start, len) = (
                file.count - (file_end - at),
                (end.min(*file_end) - at) as usize,
            );
            file.read(start, len, &mut tokens);
            let mut read = (start..).zip(&tokens[tokens.len() - len..]);
            if let Some((position, token)) =
                read.find(|&(_, &token)| token as usize >= self.vocab_size)
            {
                return Err(Error::Input(format!(
                    "{} holds token id {token}, outside the model's vocabulary of {}, at position {position}; use data \
                     made with this model's tokenizer, or for fresh weights raise model.vocab_size",
                    file.path.display(),
                    self.vocab_size
                )));
            }
            at += len as u64;
        }
        Ok(tokens)
    }
}

impl DataSource for TokenStream {
    fn count(&self) -> u64 {
        (self.range.end - self.range.start - 1) / self.seq_len
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        super::check_index(self, index)?;
        let mut sample =
            Sample::next_token(&self.read(index * self.seq_len..(index + 1) * self.seq_len + 1)?);
        sample.documents = self.document_end.map(|end| {
            let number = |ended: &mut u32, &token: &u32| {
                Some(std::mem::replace(ended, *ended + u32::from(token == end)))
            };
            sample.inputs.iter().scan(0, number).collect()
        });
        Ok(sample)
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }
}
