//! `ashloom prepare`: tokenizes text ahead of a run, into Megatron's token files.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::encoder::{DocumentEncoder, copy_ids};
use super::files::{DataFile, Format};
use super::listing::Listing;
use super::megatron::{self, MegatronWriter};
use super::meter::Watch;
use super::opener::{check_all_have_records, describe};
use super::partial;
use super::read_options::ReadOptions;
use super::shapes::Contents;
use crate::config::{DataFormat, RecordShape};
use crate::outputs::Guard;
use crate::progress::say;
use crate::reading::Reading;
use crate::{Error, Result, Tokenizer};

/// The options of [`prepare`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Preparation {
    /// The field or column of a record that holds a document; by default `text`.
    pub field: Option<String>,
    /// How the files are read; by default as their names say.
    pub format: Option<DataFormat>,
    /// What the records are; by default as their fields say.
    pub shape: Option<RecordShape>,
    /// The token after each document, as its text or its id; by default the tokenizer's own.
    #[doc(alias("eos", "eod"))]
    pub end_of_text: Option<String>,
    /// The number of threads that tokenize; by default one per core.
    pub threads: Option<usize>,
    /// Whether to replace token files at the prefix.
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

/// Tokenizes text files, files of records and folders of them into Megatron's `PREFIX.bin` and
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
    let read_options = ReadOptions {
        field: options.field.clone(),
        format: options.format,
        shape: options.shape,
        reading: Reading::Current,
    };
    let listing = Listing::new(inputs, &read_options)?;
    let files = &listing.files;
    for file in files {
        check_is_text(file, &read_options)?;
    }
    let contents = Contents::of(files, &read_options)?;
    if contents == Contents::Ids {
        check_all_have_records(files, "token ids")?;
    }

    let tokenizer_file = tokenizer.origin().map(Into::into);
    let guard = Guard::new(
        files
            .iter()
            .map(|file| file.path.clone().into())
            .chain(tokenizer_file),
    );
    check_outputs(&guard, prefix, options.overwrite)?;

    let encoder = DocumentEncoder::new(tokenizer, options.end_of_text.as_deref())?;
    let threads = ashloom_parallel::threads_per_rank(1, options.threads)?;
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .map_err(|error| Error::Input(format!("cannot start threads ({error}); use fewer")))?;

    partial::create_parent(prefix, "choose another --out")?;
    let vocab_size = tokenizer.vocab_size()?;
    let mut writer = MegatronWriter::create(prefix, vocab_size)?;
    writer.replaces = true;
    // Creating the writer took the file's lock, for which another process may have made this one wait.
    check_outputs(&guard, prefix, options.overwrite)?;

    say(&format!("reading {}", describe(files, &contents)));
    for note in [listing.note(), encoder.note()].into_iter().flatten() {
        say(&note);
    }
    let watch = Watch::shown(true);
    if contents == Contents::Ids {
        copy_ids(files, &read_options, vocab_size, &mut writer, &watch)?;
    } else {
        pool.install(|| encoder.write(files, &read_options, &mut writer, &watch))?;
    }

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

/// Only an index, and a `.bin` of the size that it states, can be an earlier output.
fn check_outputs(guard: &Guard, prefix: &Path, overwrite: bool) -> Result<()> {
    let bin = prefix.with_added_extension("bin");
    let index = prefix.with_added_extension("idx");
    if !overwrite && let Some(existing) = [&bin, &index].into_iter().find(|path| path.exists()) {
        return Err(Error::Input(format!(
            "{} exists; add --overwrite to replace it, or choose another --out",
            existing.display()
        )));
    }

    let summary = index
        .is_file()
        .then(|| megatron::read_index(&index).ok())
        .flatten();
    let bin_bytes = bin.metadata().ok().map(|file| file.len());
    let is_pair = summary
        .as_ref()
        .is_some_and(|summary| Some(summary.bin_bytes) == bin_bytes);
    guard.check_file(&bin, "--out", is_pair)?;
    guard.check_file(&index, "--out", summary.is_some())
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

fn check_is_text(file: &DataFile, options: &ReadOptions) -> Result<()> {
    let problem = if file.format == Format::Tokens {
        "is a token file already"
    } else if matches!(
        Contents::of(std::slice::from_ref(file), options)?,
        Contents::Examples { .. }
    ) {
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
