//! Files as one stream of tokens, and that stream as samples.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ashloom_core::{Model, Sample};
use xxhash_rust::xxh3::Xxh3;

use super::DataSource;
use super::files::{self, DataFile};
use super::token_file::TokenFile;
use crate::{Error, Result, Tokenizer, text};

/// Text is held in memory, so there is a limit on all of it together.
const MOST_TEXT: u64 = 2 << 30;
/// A tokenizer takes a file whole, and needs about a hundred times its size.
const MOST_TOKENIZED_FILE: u64 = 32 << 20;
/// The fingerprint and the check of ids look at this many windows of this many tokens: all of a small corpus.
const PROBES: u64 = 256;
const PROBE_LEN: u64 = 8192;

enum Segment {
    Bytes(Vec<u8>),
    Ids(Vec<u32>),
    File(TokenFile),
}

struct Corpus {
    /// Each with the position of its end in the stream.
    segments: Vec<(u64, Segment)>,
    skipped: Vec<PathBuf>,
    tokenizer: Option<Tokenizer>,
}

/// A stream of tokens from files. Text is tokenized into memory; token files are read as they are needed.
#[derive(Clone)]
pub struct Tokens {
    corpus: Arc<Corpus>,
    range: Range<u64>,
    /// Which part of the data this is, for messages.
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    All,
    Training,
    Validation,
}

impl Tokens {
    /// Joins text files, folders of them, and `.bin` token files. Only text needs a tokenizer.
    pub fn open(paths: &[PathBuf], tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let (files, skipped) = files::list(paths)?;
        let text_bytes =
            files.iter().filter_map(|file| if let DataFile::Text(path) = file { path.metadata().ok() } else { None });
        if text_bytes.map(|file| file.len()).sum::<u64>() > MOST_TEXT {
            return Err(Error::Input(
                "the text files hold more than the limit of 2 GiB; tokenize them into a .bin first".into(),
            ));
        }
        let (mut corpus, mut end, last) =
            (Corpus { segments: Vec::new(), skipped, tokenizer: None }, 0, files.len() - 1);
        for (index, file) in files.into_iter().enumerate() {
            let segment = match file {
                DataFile::Tokens(path) => Segment::File(TokenFile::open(path)?),
                DataFile::Text(path) => {
                    corpus.tokenizer = tokenizer.cloned();
                    Segment::of_text(&path, tokenizer, index == last)?
                }
            };
            end += segment.count();
            corpus.segments.push((end, segment));
        }
        Ok(Self { corpus: Arc::new(corpus), range: 0..end, role: Role::All })
    }

    /// The number of tokens.
    pub fn count(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The start of the stream, and its last `fraction`.
    pub fn hold_out(&self, fraction: f64) -> (Self, Self) {
        let cut = self.range.end - (self.count() as f64 * fraction.clamp(0.0, 1.0)).round() as u64;
        let part = |range, role| Self { corpus: self.corpus.clone(), range, role };
        let first_role = if fraction > 0.0 { Role::Training } else { self.role };
        (part(self.range.start..cut, first_role), part(cut..self.range.end, Role::Validation))
    }

    /// Sample `i` is tokens `i * seq_len` to `(i + 1) * seq_len` inclusive. There must be at least one.
    pub fn samples(&self, seq_len: usize) -> Result<TokenSamples> {
        let count = self.count();
        if seq_len == 0 || count <= seq_len as u64 {
            let (what, remedy) = match self.role {
                Role::All => ("the data", "give more data or"),
                Role::Training => ("the data left for training", "give more data, lower data.validation or"),
                Role::Validation => ("the held-out data", "raise data.validation, set it to 0, or"),
            };
            let needed = seq_len + 1;
            return Err(Error::Input(format!(
                "{what} has {count} tokens, and one sample needs {needed}; {remedy} use a shorter --seq-len"
            )));
        }
        let mut hash = Xxh3::new();
        for window in self.probes() {
            hash.update(&self.read(window)?.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        }
        let fingerprint = format!("{count} tokens with checksum {:016x}", hash.digest());
        Ok(TokenSamples { tokens: self.clone(), seq_len: seq_len as u64, document_end: None, fingerprint })
    }

    /// Looks for ids that `model` lacks. In a large token file, one that this misses is refused when it is reached.
    pub(crate) fn check(&self, model: &Model) -> Result<()> {
        self.corpus.tokenizer.iter().try_for_each(|tokenizer| tokenizer.check_fits(model))?;
        for window in self.probes() {
            let tokens = self.read(window.clone())?;
            let Some((at, token)) =
                (window.start..).zip(tokens).find(|&(_, token)| token as usize >= model.vocab_size())
            else {
                continue;
            };
            let file = match self.corpus.segment_at(self.range.start + at) {
                (_, Segment::File(file)) => file.path.display().to_string(),
                _ => "the data".into(),
            };
            return Err(Error::Input(format!(
                "{file} holds token id {token}, outside the model's vocabulary of {}; use data made with this model's \
                 tokenizer, or for fresh weights raise model.vocab_size",
                model.vocab_size()
            )));
        }
        Ok(())
    }

    /// A note on the files that were passed over, if there are any.
    pub(crate) fn skipped(&self) -> Vec<String> {
        let skipped = &self.corpus.skipped;
        let note = |first: &PathBuf| {
            format!("passed over {} file(s) that are not text, such as {}", skipped.len(), first.display())
        };
        skipped.first().map(note).into_iter().collect()
    }

    fn probes(&self) -> impl Iterator<Item = Range<u64>> {
        let (count, stride) = (self.count(), (self.count() / PROBES).max(PROBE_LEN));
        let starts =
            (0..count.div_ceil(stride)).map(move |probe| probe * stride).chain([count.saturating_sub(PROBE_LEN)]);
        starts.map(move |start| start..count.min(start + PROBE_LEN))
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u32>> {
        let (mut at, end, mut tokens) = (self.range.start + range.start, self.range.start + range.end, Vec::new());
        while at < end {
            let (segment_end, segment) = self.corpus.segment_at(at);
            let (start, len) = (segment.count() - (segment_end - at), (end.min(*segment_end) - at) as usize);
            match segment {
                Segment::Bytes(bytes) => {
                    tokens.extend(bytes[start as usize..][..len].iter().map(|&byte| u32::from(byte)))
                }
                Segment::Ids(ids) => tokens.extend(&ids[start as usize..][..len]),
                Segment::File(file) => file.read(start, len, &mut tokens)?,
            }
            at += len as u64;
        }
        Ok(tokens)
    }
}

impl Corpus {
    fn segment_at(&self, position: u64) -> &(u64, Segment) {
        &self.segments[self.segments.partition_point(|(end, _)| *end <= position)]
    }
}

impl Segment {
    fn of_text(path: &Path, tokenizer: Option<&Tokenizer>, is_last: bool) -> Result<Self> {
        let tokenizer = tokenizer.ok_or_else(|| {
            let path = path.display();
            Error::Input(format!("{path} is text, and the model has no tokenizer of its own; add --tokenizer bytes, or name a tokenizer.json"))
        })?;
        let is_bytes = tokenizer.is_bytes();
        let limit = if is_bytes { MOST_TEXT } else { MOST_TOKENIZED_FILE };
        let mut text = text::read(path, limit, "split it into smaller files, or tokenize it into a .bin first")?;
        // Or its last word would run into the next file's first.
        if !is_last && !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        Ok(if is_bytes { Self::Bytes(text.into_bytes()) } else { Self::Ids(tokenizer.encode(&text)?) })
    }

    fn count(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Ids(ids) => ids.len() as u64,
            Self::File(file) => file.count,
        }
    }
}

/// A stream of [`Tokens`], cut into samples for predicting the next token.
#[derive(Clone)]
pub struct TokenSamples {
    tokens: Tokens,
    seq_len: u64,
    document_end: Option<u32>,
    fingerprint: String,
}

impl TokenSamples {
    /// Starts a new document after each `token`.
    #[must_use]
    pub fn with_document_end(self, token: Option<u32>) -> Self {
        Self { document_end: token, ..self }
    }
}

impl DataSource for TokenSamples {
    fn count(&self) -> u64 {
        (self.tokens.count() - 1) / self.seq_len
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        if index >= self.count() {
            return Err(Error::Input(format!("there is no sample {index}; the data has {}", self.count())));
        }
        let mut sample = Sample::next_token(&self.tokens.read(index * self.seq_len..(index + 1) * self.seq_len + 1)?);
        sample.documents = self.document_end.map(|end| {
            let number =
                |ended: &mut u32, &token: &u32| Some(std::mem::replace(ended, *ended + u32::from(token == end)));
            sample.inputs.iter().scan(0, number).collect()
        });
        Ok(sample)
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn all(paths: &[PathBuf]) -> Result<Vec<u32>> {
        let tokens = Tokens::open(paths, Some(&Tokenizer::bytes()))?;
        tokens.read(0..tokens.count())
    }

    #[test]
    fn a_folder_gives_its_text_in_name_order_without_stray_files() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("b é/.git")).unwrap();
        let files: [(&str, &[u8]); 7] = [
            ("c.TXT", b"three"),
            ("a.md", b"one\r\n"),
            ("b é/x", b"two"),
            ("b é/.git/HEAD", b"no"),
            (".DS_Store", b"no"),
            ("logo.png", b"\x89PNG\0"),
            ("empty.txt", b""),
        ];
        files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        assert_eq!(all(&[folder.path().into()]).unwrap(), Tokenizer::bytes().encode("one\ntwo\nthree\n").unwrap());
    }

    #[test]
    fn token_files_of_each_kind_join_into_samples() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, parts: &[&[u8]]| fs::write(folder.path().join(name), parts.concat()).unwrap();
        let header = [20_240_801u32, 7, 2].map(u32::to_le_bytes).concat();
        write("a.BIN", &[&[1, 0, 2, 1, 3, 0]]);
        write("b.bin", &[&header, &[0; 1012], &[4, 0, 1, 0, 9, 0, 0, 0]]);
        write("c.bin", &[&[6, 0, 0, 0, 7, 0, 0, 0, 8, 0, 0, 0]]);
        write("c.idx", &[b"MMIDIDX\0\0", &1u64.to_le_bytes(), &[4]]);
        let paths = [folder.path().to_owned()];
        assert_eq!(all(&paths).unwrap(), [1, 258, 3, 65_540, 9, 6, 7, 8]);

        let samples = Tokens::open(&paths, None).unwrap().samples(3).unwrap().with_document_end(Some(9));
        let mut expected = Sample::next_token(&[65_540, 9, 6, 7]);
        expected.documents = Some(vec![0, 0, 1]);
        assert_eq!((samples.count(), samples.sample(1).unwrap()), (2, expected));

        write("b.bin", &[&header, &[0; 1016]]);
        assert!(all(&paths).unwrap_err().to_string().contains("b.bin has 1028 bytes"));
    }
}
