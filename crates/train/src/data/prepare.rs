//! Text to Megatron's token files.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::batches::map_in_order;
use super::documents::{Piece, Pieces};
use super::files::{DataFile, Format, Listing, suffixed};
use super::megatron::MegatronWriter;
use super::meter::Meter;
use super::{partial, records};
use crate::run::say;
use crate::{Error, Result, Tokenizer};

/// How [`prepare`] works.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Preparation {
    /// The field of JSON Lines, or column of Parquet, that holds a document; by default `text`.
    pub field: Option<String>,
    /// The token after each document, as its text or its id; by default the tokenizer's own.
    pub end_of_text: Option<String>,
    /// By default one per core.
    pub threads: Option<usize>,
    /// Whether to replace files at the prefix.
    pub overwrite: bool,
}

/// What [`prepare`] wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Prepared {
    /// The number of documents, without empty ones.
    pub documents: u64,
    /// The number of tokens, with those that end documents.
    pub tokens: u64,
}

/// Tokenizes text files, JSON Lines, Parquet and folders of them into Megatron's `PREFIX.bin` and `PREFIX.idx`.
///
/// It takes the same memory for any amount of text, and shows its progress on standard error.
pub fn prepare(
    inputs: &[PathBuf],
    tokenizer: &Tokenizer,
    prefix: &Path,
    options: &Preparation,
) -> Result<Prepared> {
    if prefix.file_name().is_none() || prefix.to_string_lossy().ends_with(std::path::is_separator) {
        return Err(Error::Input(format!(
            "--out is `{}`, which names no file; give a prefix such as {}",
            prefix.display(),
            prefix.join("corpus").display()
        )));
    }
    let listing = Listing::of(inputs)?;
    for file in &listing.files {
        let problem = match file.format {
            Format::Tokens => "is a token file already",
            _ if options.field.is_none() && records::holds_examples(file)? => {
                "holds examples for fine-tuning, whose answers token files cannot mark (or name a text with --field)"
            }
            _ => continue,
        };
        return Err(Error::Input(format!(
            "{} {problem}; give it to `ashloom train` as it is",
            file.path.display()
        )));
    }
    let (encoder, tokens) = (
        Encoder::new(tokenizer, options.end_of_text.as_deref())?,
        suffixed(prefix, "bin"),
    );
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(ashloom_parallel::threads_per_rank(1, options.threads)?);
    let pool = pool
        .build()
        .map_err(|error| Error::Input(format!("cannot start threads ({error}); use fewer")))?;
    partial::create_parent(prefix, "choose another --out")?;
    let writer = MegatronWriter::create(prefix, tokenizer.vocab_size()?)?;
    if tokens.exists() && !options.overwrite {
        return Err(Error::Input(format!(
            "{} exists; add --overwrite to replace it, or choose another --out",
            tokens.display()
        )));
    }
    listing
        .note()
        .into_iter()
        .chain(encoder.note())
        .for_each(|note| say(&note));
    let writer =
        pool.install(|| encoder.write(&listing.files, options.field.as_deref(), writer, true))?;
    let prepared = Prepared {
        documents: writer.documents(),
        tokens: writer.token_count,
    };
    if prepared.tokens == 0 {
        return Err(Error::Input(format!(
            "{} holds no text; name files that do",
            inputs[0].display()
        )));
    }
    writer.finish(true).map(|()| prepared)
}

/// A tokenizer, and what goes around each document.
pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    before: Vec<u32>,
    after: Vec<u32>,
    pub end_of_text: Option<u32>,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, end_of_text: Option<&str>) -> Result<Self> {
        let ((before, mut after), end_of_text) =
            (tokenizer.frame()?, tokenizer.end_of_text(end_of_text)?);
        after.extend(end_of_text.filter(|end| after.last() != Some(end)));
        Ok(Self {
            tokenizer,
            before,
            after,
            end_of_text,
        })
    }

    pub(super) fn note(&self) -> Option<String> {
        (self.end_of_text.is_none() && !self.tokenizer.is_bytes()).then(|| {
            "warning: the tokenizer has no end-of-text token, so only a newline parts documents; name one with --end-of-text"
                .into()
        })
    }

    pub(super) fn write(
        &self,
        files: &[DataFile],
        field: Option<&str>,
        mut writer: MegatronWriter,
        is_shown: bool,
    ) -> Result<MegatronWriter> {
        let meter = Meter::default();
        let mut show_progress = meter.display(files, is_shown);
        let mut pieces = Pieces::new(files, field.unwrap_or(records::TEXT), self.tokenizer, meter);
        let mut ahead = pieces.next()?;
        let next = || {
            let Some(mut piece) = ahead.take() else {
                return Ok(None);
            };
            ahead = pieces.next()?;
            // Or its last word would run into the next document's first.
            if self.end_of_text.is_none()
                && piece.is_last
                && ahead.is_some()
                && !piece.text.ends_with('\n')
            {
                piece.text.push('\n');
            }
            show_progress();
            let bytes = piece.text.len();
            Ok(Some((piece, bytes)))
        };
        let encode = |Piece {
                          text,
                          context_tokens,
                          is_first,
                          is_last,
                      }| {
            let ids = self.tokenizer.encode(&text)?;
            let [before, after] = [(is_first, &self.before), (is_last, &self.after)]
                .map(|(applies, tokens)| if applies { &tokens[..] } else { &[] });
            Ok((
                [before, ids.get(context_tokens..).unwrap_or_default(), after].concat(),
                is_last,
            ))
        };
        map_in_order(next, encode, |(tokens, is_last)| {
            writer.extend(&tokens)?;
            if is_last {
                writer.end_document()
            } else {
                Ok(())
            }
        })?;
        if is_shown && pieces.empty > 0 && writer.token_count > 0 {
            say(&format!(
                "left out {} document(s) that are empty or null",
                pieces.empty
            ));
        }
        Ok(writer)
    }
}
