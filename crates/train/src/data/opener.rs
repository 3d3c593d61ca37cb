//! Opens any files as a corpus, tokenizing those that are not tokens yet.
//!
//! Every rank opens the data for itself, perhaps at the same moment and on a shared cache. A cached
//! file is therefore written under a lock: the first process does the work, and the others wait for
//! the lock and then find the finished file.

use std::path::PathBuf;
use std::sync::Arc;

use super::cache::CacheEntry;
use super::data_source::DataSource;
use super::encoder::DocumentEncoder;
use super::examples::ExampleEncoder;
use super::files::{DataFile, Format};
use super::listing::Listing;
use super::megatron::MegatronWriter;
use super::packed::PackedExamples;
use super::partial::PartialFile;
use super::split::Split;
use super::token_file::TokenFile;
use super::tokens::TokenStream;
use super::{packer, records};
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer};

/// Opened files, before any validation data is held out.
pub(super) enum Corpus {
    Stream(TokenStream),
    Examples(PackedExamples),
}

impl Corpus {
    /// One split of the corpus. `name` is what messages call the corpus.
    pub(super) fn split(&self, split: Split, name: &str) -> Result<Arc<dyn DataSource>> {
        Ok(match self {
            Self::Stream(stream) => Arc::new(stream.split(split, name)?),
            Self::Examples(examples) => Arc::new(examples.split(split, name)?),
        })
    }
}

pub(super) struct Opener<'a> {
    pub config: &'a RunConfig,
    pub source: &'a ModelSource,
    /// Whether to show the progress of tokenizing.
    pub shows_progress: bool,
    /// Lines for the log on how the files were read.
    pub notes: Vec<String>,
}

impl Opener<'_> {
    /// Opens `paths` as one corpus, which messages call `name`.
    ///
    /// `field` is the field of a record that holds its text, and overrides `data.field`. With
    /// neither, the first record decides whether the corpus is examples for fine-tuning.
    pub(super) fn open(
        &mut self,
        paths: &[PathBuf],
        field: Option<&str>,
        name: &str,
    ) -> Result<Corpus> {
        let listing = Listing::new(paths)?;
        self.notes.extend(listing.note());

        let field = field.or(self.config.data.field.as_deref());
        if field.is_none() && records::holds_examples(&listing.files[0])? {
            let examples = self.open_examples(&listing.files)?;
            self.notes.push(examples.note(name));
            return Ok(Corpus::Examples(examples));
        }
        Ok(Corpus::Stream(self.open_stream(&listing.files, field)?))
    }

    fn open_stream(&mut self, files: &[DataFile], field: Option<&str>) -> Result<TokenStream> {
        // Neighbouring files of text are tokenized into one token file. A file that is tokens
        // already forms a group of its own.
        let is_text = |file: &DataFile| file.format != Format::Tokens;
        let mut token_files = Vec::new();
        for group in files.chunk_by(|a, b| is_text(a) && is_text(b)) {
            let token_file = if is_text(&group[0]) {
                self.open_text(group, field)?
            } else {
                TokenFile::open(group[0].path.clone())?
            };
            token_files.push(token_file);
        }

        let model = self.source.model();
        Ok(TokenStream::new(
            token_files,
            self.config.seq_len(model),
            model.vocab_size(),
            self.config.data.document_end,
        ))
    }

    /// The tokens of `files`, which are tokenized first unless the cache has them.
    fn open_text(&mut self, files: &[DataFile], field: Option<&str>) -> Result<TokenFile> {
        let data_config = &self.config.data;
        let tokenizer = self.tokenizer_for(&files[0])?;
        let encoder = DocumentEncoder::new(&tokenizer, data_config.end_of_text.as_deref())?;
        if let Some(note) = encoder.note()
            && !self.notes.contains(&note)
        {
            self.notes.push(note);
        }

        let settings = (tokenizer.files(), field, encoder.end_of_text);
        let entry = CacheEntry::new(files, settings, data_config.cache.as_deref())?;
        let path = entry.prefix.with_added_extension("bin");
        if !path.exists() {
            let mut writer = MegatronWriter::create(&entry.prefix, tokenizer.vocab_size()?)?;
            // Another process may have written the file while this one waited for the lock.
            if !path.exists() {
                encoder.write(files, field, &mut writer, self.shows_progress)?;
                writer.finish(entry.is_persistent())?;
            }
        }

        if entry.is_persistent() {
            let note = format!("the tokenized text is cached in {}", path.display());
            self.notes.push(note);
        }
        TokenFile::open(path)
    }

    /// The examples in `files`, which are tokenized and packed first unless the cache has them.
    fn open_examples(&self, files: &[DataFile]) -> Result<PackedExamples> {
        if let Some(other) = files.iter().find(|file| !file.format.has_records()) {
            return Err(Error::Input(format!(
                "{} holds examples for fine-tuning and {} does not; leave one out, or make each a \
                 [[data.source]]",
                files[0].path.display(),
                other.path.display()
            )));
        }

        let data_config = &self.config.data;
        let tokenizer = self.tokenizer_for(&files[0])?;
        let seq_len = self.config.seq_len(self.source.model());
        let end_of_text = tokenizer.end_of_text(data_config.end_of_text.as_deref())?;

        let settings = (tokenizer.files(), seq_len, end_of_text);
        let entry = CacheEntry::new(files, settings, data_config.cache.as_deref())?;
        let path = entry.prefix.with_added_extension("examples");
        if !path.exists() {
            let mut output = PartialFile::create(path.clone())?;
            // Another process may have written the file while this one waited for the lock.
            if !path.exists() {
                let encoder = ExampleEncoder::new(&tokenizer, end_of_text)?;
                packer::pack(files, &encoder, seq_len, &mut output, self.shows_progress)?;
                output.sync()?;
                output.commit()?;
            }
        }
        PackedExamples::open(&path, seq_len)
    }

    /// The model's tokenizer. If it has none, the error names `file` as the reason to need one.
    fn tokenizer_for(&self, file: &DataFile) -> Result<Tokenizer> {
        let Some(tokenizer) = self.source.tokenizer() else {
            return Err(Error::Input(format!(
                "{} is text, and the model has no tokenizer of its own; add --tokenizer bytes, or \
                 name a tokenizer.json or a model on the hub",
                file.path.display()
            )));
        };
        tokenizer.check_fits(self.source.model())?;
        Ok(tokenizer)
    }
}
