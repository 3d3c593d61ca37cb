//! `ashloom prepare`: tokenizes text ahead of a run, into Megatron's token files.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::encoder::DocumentEncoder;
use super::files::{DataFile, Format};
use super::listing::Listing;
use super::megatron::MegatronWriter;
use super::{partial, records};
use crate::progress::say;
use crate::{Error, Result, Tokenizer};

/// The options of [`prepare`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Preparation {
    /// The field of JSON Lines, or column of Parquet, that holds a document; by default `text`.
    pub field: Option<String>,
    /// The token after each document, as its text or its id; by default the tokenizer's own.
    #[doc(alias("eos", "eod"))]
    pub end_of_text: Option<String>,
    /// The number of threads that tokenize; by default one per core.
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
    /// The number of tokens, including the end-of-text tokens.
    pub tokens: u64,
}

/// Tokenizes text files, JSON Lines, Parquet and folders of them into Megatron's `PREFIX.bin` and
/// `PREFIX.idx`.
///
/// It takes the same memory for any amount of text, and shows its progress on standard error.
#[doc(alias = "preprocess_data")]
pub fn prepare(
    inputs: &[PathBuf],
    tokenizer: &Tokenizer,
    prefix: &Path,
    options: &Preparation,
) -> Result<Prepared> {
    check_prefix(prefix)?;
    let field = options.field.as_deref();
    let listing = Listing::new(inputs)?;
    for file in &listing.files {
        check_is_text(file, field)?;
    }

    let encoder = DocumentEncoder::new(tokenizer, options.end_of_text.as_deref())?;
    let threads = ashloom_parallel::threads_per_rank(1, options.threads)?;
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .map_err(|error| Error::Input(format!("cannot start threads ({error}); use fewer")))?;

    // Creating the writer takes the file's lock, so no other process can slip in after the check.
    partial::create_parent(prefix, "choose another --out")?;
    let mut writer = MegatronWriter::create(prefix, tokenizer.vocab_size()?)?;
    let bin = prefix.with_added_extension("bin");
    if bin.exists() && !options.overwrite {
        return Err(Error::Input(format!(
            "{} exists; add --overwrite to replace it, or choose another --out",
            bin.display()
        )));
    }

    for note in [listing.note(), encoder.note()].into_iter().flatten() {
        say(&note);
    }
    pool.install(|| encoder.write(&listing.files, field, &mut writer, true))?;

    let prepared = Prepared {
        documents: writer.document_count(),
        tokens: writer.token_count,
    };
    if prepared.tokens == 0 {
        return Err(Error::Input(format!(
            "{} holds no text; name files that do",
            inputs[0].display()
        )));
    }
    writer.finish(true)?;
    Ok(prepared)
}

fn check_prefix(prefix: &Path) -> Result<()> {
    let ends_in_separator = prefix.to_string_lossy().ends_with(std::path::is_separator);
    if prefix.file_name().is_none() || ends_in_separator {
        return Err(Error::Input(format!(
            "--out is `{}`, which names no file; give a prefix such as {}",
            prefix.display(),
            prefix.join("corpus").display()
        )));
    }
    Ok(())
}

fn check_is_text(file: &DataFile, field: Option<&str>) -> Result<()> {
    let problem = if file.format == Format::Tokens {
        "is a token file already"
    } else if field.is_none() && records::holds_examples(file)? {
        "holds examples for fine-tuning, whose answers token files cannot mark (or name a text \
         with --field)"
    } else {
        return Ok(());
    };
    Err(Error::Input(format!(
        "{} {problem}; give it to `ashloom train` as it is",
        file.path.display()
    )))
}
