//! Opens any files as a corpus, tokenizing those that are not tokens yet.
//!
//! Every rank opens the data for itself, perhaps at the same moment and on a shared cache. A cached
//! file is therefore written under a lock: the first process does the work, and the others wait for
//! the lock and then find the finished file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cache::CacheEntry;
use super::data_source::DataSource;
use super::encoder::{DocumentEncoder, copy_ids};
use super::examples::ExampleEncoder;
use super::files::{DataFile, Format};
use super::listing::Listing;
use super::megatron::MegatronWriter;
use super::meter::Watch;
use super::packed::PackedExamples;
use super::packer;
use super::pair_file::{self, PairFile};
use super::partial::PartialFile;
use super::read_options::ReadOptions;
use super::shapes::Contents;
use super::split::Split;
use super::token_file::TokenFile;
use super::tokens::TokenStream;
use crate::config::RecordShape;
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer};

/// Opened files, before any validation data is held out.
pub(super) enum Corpus {
    Stream(TokenStream),
    Examples(PackedExamples),
    Pairs(PairFile),
}

impl Corpus {
    /// One split of the corpus. `name` is what messages call the corpus.
    pub(super) fn split(&self, split: Split, name: &str) -> Result<Arc<dyn DataSource>> {
        Ok(match self {
            Self::Stream(stream) => Arc::new(stream.split(split, name)?),
            Self::Examples(examples) => Arc::new(examples.split(split, name)?),
            Self::Pairs(pairs) => Arc::new(pairs.split(split, name)?),
        })
    }
}

pub(super) struct Opener<'a> {
    pub config: &'a RunConfig,
    source: &'a ModelSource,
    watch: &'a Watch,
    /// Lines for the log on how the files were read.
    pub notes: Vec<String>,
    /// The tokens that end a document or an answer in the data so far.
    pub end_tokens: BTreeSet<u32>,
}

impl<'a> Opener<'a> {
    pub(super) fn new(config: &'a RunConfig, source: &'a ModelSource, watch: &'a Watch) -> Self {
        Self {
            config,
            source,
            watch,
            notes: Vec::new(),
            end_tokens: BTreeSet::new(),
        }
    }

    /// Opens `paths` as one corpus, which messages call `name`.
    pub(super) fn open(
        &mut self,
        paths: &[PathBuf],
        options: &ReadOptions,
        name: &str,
    ) -> Result<Corpus> {
        let listing = Listing::new(paths, options)?;
        let files = &listing.files;
        let contents = Contents::of(files, options)?;
        self.notes
            .push(format!("reading {name}: {}", describe(files, &contents)));
        self.notes.extend(listing.note());

        let Contents::Examples {
            shape,
            is_conversation,
        } = contents
        else {
            return Ok(Corpus::Stream(self.open_stream(files, options, &contents)?));
        };
        check_all_have_records(files, "examples for fine-tuning")?;
        // Token ids need no tokenizer, so any will do.
        let tokenizer = match self.tokenizer_for(&files[0], options) {
            Err(_) if shape == RecordShape::Tokens => Tokenizer::bytes(),
            tokenizer => tokenizer?,
        };

        let (corpus, note) = if shape == RecordShape::Preference {
            let pairs = self.open_examples(
                files,
                options,
                &tokenizer,
                "pairs",
                PairFile::open,
                pair_file::write,
            )?;
            let note = pairs.note(name);
            (Corpus::Pairs(pairs), note)
        } else {
            let examples = self.open_examples(
                files,
                options,
                &tokenizer,
                "examples",
                PackedExamples::open,
                packer::pack,
            )?;
            let note = examples.note(name);
            (Corpus::Examples(examples), note)
        };
        if is_conversation && tokenizer.has_chat_template()? {
            self.end_tokens.extend(tokenizer.end_of_turn());
        } else if shape == RecordShape::Alpaca {
            let note = "the tokenizer has no chat template, so each instruction stands between \
                        `### Instruction:` and `### Response:`";
            self.notes.push(note.into());
        }
        self.notes.push(note);
        Ok(corpus)
    }

    fn open_stream(
        &mut self,
        files: &[DataFile],
        options: &ReadOptions,
        contents: &Contents,
    ) -> Result<TokenStream> {
        // Neighbouring files of text are tokenized into one token file. A file that is tokens
        // already forms a group of its own.
        let is_text = |file: &DataFile| file.format != Format::Tokens;
        let mut token_files = Vec::new();
        let mut widths = BTreeSet::new();
        for group in files.chunk_by(|a, b| is_text(a) && is_text(b)) {
            let token_file = if !is_text(&group[0]) {
                let file = TokenFile::open(group[0].path.clone(), options)?;
                widths.insert(file.bits_per_token());
                file
            } else if *contents == Contents::Ids {
                self.open_ids(group, options)?
            } else {
                self.open_text(group, options)?
            };
            token_files.push(token_file);
        }
        for bits in widths {
            self.note_once(format!("token files have {bits} bits to an id"));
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
    fn open_text(&mut self, files: &[DataFile], options: &ReadOptions) -> Result<TokenFile> {
        let data_config = &self.config.data;
        let tokenizer = self.tokenizer_for(&files[0], options)?;
        let encoder = DocumentEncoder::new(&tokenizer, data_config.end_of_text.as_deref())?;
        if let Some(note) = encoder.note() {
            self.note_once(note);
        }
        self.end_tokens.extend(encoder.end_of_text);

        let settings = (tokenizer.files(), options, encoder.end_of_text);
        let entry = CacheEntry::new(files, settings, data_config.cache.as_deref())?;
        let watch = self.watch;
        self.cached_tokens(&entry, tokenizer.vocab_size()?, |writer| {
            encoder.write(files, options, writer, watch)
        })
    }

    /// The `input_ids` of the records in `files`, as a token file.
    fn open_ids(&mut self, files: &[DataFile], options: &ReadOptions) -> Result<TokenFile> {
        check_all_have_records(files, "token ids")?;
        let vocab_size = self.source.model().vocab_size();
        let entry = CacheEntry::new(
            files,
            (options, vocab_size),
            self.config.data.cache.as_deref(),
        )?;
        let watch = self.watch;
        self.cached_tokens(&entry, vocab_size, |writer| {
            copy_ids(files, options, vocab_size, writer, watch)
        })
    }

    /// The token file of `entry`. If it is absent or damaged, `write` makes it.
    fn cached_tokens(
        &mut self,
        entry: &CacheEntry,
        vocab_size: usize,
        write: impl FnOnce(&mut MegatronWriter) -> Result<()>,
    ) -> Result<TokenFile> {
        let path = entry.prefix.with_added_extension("bin");
        if entry.is_persistent() {
            self.notes.push(format!(
                "the tokenized text is cached in {}",
                path.display()
            ));
        }

        // Without its index, a file that is cut short would pass for a bare one.
        let open = || TokenFile::open(path.clone(), &ReadOptions::default());
        let open_whole = || open().ok().filter(|_| path.with_extension("idx").is_file());
        if let Some(file) = open_whole() {
            return Ok(file);
        }
        let mut writer = MegatronWriter::create(&entry.prefix, vocab_size)?;
        // Another process may have written the file while this one waited for the lock.
        if let Some(file) = open_whole() {
            return Ok(file);
        }
        write(&mut writer)?;
        writer.finish(entry.is_persistent())?;
        open()
    }

    /// The examples in `files`, which `write` tokenizes first unless the cache has them whole, in a file with this
    /// `extension`.
    fn open_examples<T>(
        &mut self,
        files: &[DataFile],
        options: &ReadOptions,
        tokenizer: &Tokenizer,
        extension: &str,
        open: fn(&Path, usize) -> Result<T>,
        write: fn(&[DataFile], &ExampleEncoder, usize, &mut PartialFile, &Watch) -> Result<()>,
    ) -> Result<T> {
        let data_config = &self.config.data;
        let model = self.source.model();
        let seq_len = self.config.seq_len(model);
        let end_of_text = tokenizer.end_of_text(data_config.end_of_text.as_deref())?;
        self.end_tokens.extend(end_of_text);

        let settings = (
            tokenizer.files(),
            options,
            seq_len,
            end_of_text,
            model.vocab_size(),
        );
        let entry = CacheEntry::new(files, settings, data_config.cache.as_deref())?;
        let path = entry.prefix.with_added_extension(extension);
        if let Ok(examples) = open(&path, seq_len) {
            return Ok(examples);
        }
        let mut output = PartialFile::create(path.clone())?;
        // Another process may have written the file while this one waited for the lock.
        if let Ok(examples) = open(&path, seq_len) {
            return Ok(examples);
        }
        let encoder = ExampleEncoder::new(tokenizer, options, model.vocab_size(), end_of_text)?;
        write(files, &encoder, seq_len, &mut output, self.watch)?;
        output.sync()?;
        output.commit()?;
        open(&path, seq_len)
    }

    /// The model's tokenizer. If it has none, the error names `file` as the reason to need one.
    fn tokenizer_for(&self, file: &DataFile, options: &ReadOptions) -> Result<Tokenizer> {
        let Some(tokenizer) = self.source.tokenizer() else {
            return Err(Error::Input(format!(
                "{} is text, and the model has no tokenizer of its own; add --tokenizer bytes, or \
                 name a tokenizer.json or a model on the hub",
                file.path.display()
            )));
        };
        tokenizer.check_fits(self.source.model())?;
        Ok(tokenizer.for_reading(options.reading))
    }

    fn note_once(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

/// Refuses plain text or token files beside records that hold `what`.
pub(super) fn check_all_have_records(files: &[DataFile], what: &str) -> Result<()> {
    match files.iter().find(|file| !file.format.has_records()) {
        Some(other) => Err(Error::Input(format!(
            "{} holds {what} and {} does not; leave one out, or make each a [[data.source]]",
            files[0].path.display(),
            other.path.display()
        ))),
        None => Ok(()),
    }
}

/// How files are understood, such as "2 files of CSV, as documents in `text`".
pub(super) fn describe(files: &[DataFile], contents: &Contents) -> String {
    let mut counts: Vec<(Format, usize)> = Vec::new();
    for file in files {
        match counts.iter_mut().find(|(format, _)| *format == file.format) {
            Some((_, count)) => *count += 1,
            None => counts.push((file.format, 1)),
        }
    }

    let describe = |(format, count): (Format, usize)| {
        let files = if count == 1 { "file" } else { "files" };
        if format.has_records() {
            format!("{count} {files} of {format}, as {contents}")
        } else {
            format!("{count} {files} of {format}")
        }
    };
    counts
        .into_iter()
        .map(describe)
        .collect::<Vec<_>>()
        .join("; ")
}
