//! Opens any files as samples, tokenizing and caching those that are text.

use std::path::PathBuf;
use std::sync::Arc;

use super::cache::Entry;
use super::examples::ExampleEncoder;
use super::files::{DataFile, Format, Listing, suffixed};
use super::megatron::MegatronWriter;
use super::packed::{self, PackedExamples};
use super::partial::PartialFile;
use super::prepare::Encoder;
use super::token_file::TokenFile;
use super::tokens::TokenStream;
use super::{DataSource, Part, records};
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer};

pub(super) enum Corpus {
    Stream(TokenStream),
    Examples(PackedExamples),
}

impl Corpus {
    /// `name` is what messages call the corpus.
    pub(super) fn part(&self, part: Part, name: &str) -> Result<Arc<dyn DataSource>> {
        Ok(match self {
            Self::Stream(stream) => Arc::new(stream.part(part, name)?),
            Self::Examples(examples) => Arc::new(examples.part(part, name)?),
        })
    }
}

pub(super) struct Opener<'a> {
    pub config: &'a RunConfig,
    pub source: &'a ModelSource,
    /// Whether to show the progress of tokenizing.
    pub is_shown: bool,
    /// For the log.
    pub notes: Vec<String>,
}

impl Opener<'_> {
    pub(super) fn open(
        &mut self,
        paths: &[PathBuf],
        field: Option<&str>,
        name: &str,
    ) -> Result<Corpus> {
        let (listing, field) = (
            Listing::of(paths)?,
            field.or(self.config.data.field.as_deref()),
        );
        self.notes.extend(listing.note());
        let (model, files) = (self.source.model(), &listing.files);
        if field.is_none() && records::holds_examples(&files[0])? {
            let examples = self.examples(files)?;
            self.notes.push(examples.note(name));
            return Ok(Corpus::Examples(examples));
        }
        let mut opened = Vec::new();
        for run in files.chunk_by(|a, b| a.format != Format::Tokens && b.format != Format::Tokens) {
            opened.push(match &run[0] {
                DataFile {
                    path,
                    format: Format::Tokens,
                } => TokenFile::open(path.clone())?,
                _ => self.text(run, field)?,
            });
        }
        let seq_len = self.config.seq_len(model);
        Ok(Corpus::Stream(TokenStream::new(
            opened,
            seq_len,
            model.vocab_size(),
            self.config.data.document_end,
        )))
    }

    fn tokenizer_for(&self, file: &DataFile) -> Result<Tokenizer> {
        let tokenizer = self.source.tokenizer().ok_or_else(|| {
            Error::Input(format!(
                "{} is text, and the model has no tokenizer of its own; add --tokenizer bytes, or name a \
                 tokenizer.json or a model on the hub",
                file.path.display()
            ))
        })?;
        tokenizer
            .check_fits(self.source.model())
            .map(|()| tokenizer)
    }

    fn text(&mut self, files: &[DataFile], field: Option<&str>) -> Result<TokenFile> {
        let (tokenizer, data) = (self.tokenizer_for(&files[0])?, &self.config.data);
        let encoder = Encoder::new(&tokenizer, data.end_of_text.as_deref())?;
        self.notes
            .extend(encoder.note().filter(|note| !self.notes.contains(note)));
        let entry = Entry::of(
            files,
            (tokenizer.files(), field, encoder.end_of_text),
            data.cache.as_deref(),
        )?;
        let path = suffixed(&entry.prefix, "bin");
        if !path.exists() {
            let writer = MegatronWriter::create(&entry.prefix, tokenizer.vocab_size()?)?;
            // Another process may have written it while this one waited.
            if !path.exists() {
                encoder
                    .write(files, field, writer, self.is_shown)?
                    .finish(entry.is_kept())?;
            }
        }
        self.notes.extend(
            entry
                .is_kept()
                .then(|| format!("the tokenized text is cached in {}", path.display())),
        );
        TokenFile::open(path)
    }

    fn examples(&self, files: &[DataFile]) -> Result<PackedExamples> {
        if let Some(other) = files
            .iter()
            .find(|file| matches!(file.format, Format::Text | Format::Tokens))
        {
            return Err(Error::Input(format!(
                "{} holds examples for fine-tuning and {} does not; leave one out, or make each a [[data.source]]",
                files[0].path.display(),
                other.path.display()
            )));
        }
        let (tokenizer, data) = (self.tokenizer_for(&files[0])?, &self.config.data);
        let (seq_len, end) = (
            self.config.seq_len(self.source.model()),
            tokenizer.end_of_text(data.end_of_text.as_deref())?,
        );
        let entry = Entry::of(
            files,
            (tokenizer.files(), seq_len, end),
            data.cache.as_deref(),
        )?;
        let path = suffixed(&entry.prefix, "examples");
        if !path.exists() {
            let mut file = PartialFile::create(path.clone())?;
            if !path.exists() {
                packed::pack(
                    files,
                    &ExampleEncoder::new(&tokenizer, end)?,
                    seq_len,
                    &mut file,
                    self.is_shown,
                )?;
                file.sync().and_then(|()| file.commit())?;
            }
        }
        PackedExamples::open(&path, seq_len)
    }
}
