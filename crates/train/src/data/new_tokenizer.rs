//! `ashloom tokenizer train`: learns a byte-level BPE tokenizer, like GPT-2's, from a corpus.

use std::fs;
use std::iter;
use std::path::{Path, PathBuf};

use ashloom_store::Location;
use serde_json::json;
use tokenizers::AddedToken;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::documents::PieceReader;
use super::files::{DataFile, Format};
use super::listing::Listing;
use super::meter::{Meter, Watch};
use super::opener::describe;
use super::read_options::ReadOptions;
use super::shapes::Contents;
use crate::config::DataSection;
use crate::model_files::{TOKENIZER_CONFIG_FILE, TOKENIZER_FILE};
use crate::outputs::Guard;
use crate::progress::say;
use crate::reading::Reading;
use crate::{Error, Result, Tokenizer};

const END_OF_TEXT: &str = "<|endoftext|>";
/// The last two are ChatML's, so that the model can later be tuned on conversations.
const SPECIAL_TOKENS: [&str; 3] = [END_OF_TEXT, "<|im_start|>", "<|im_end|>"];
const CHAT_TEMPLATE: &str = "{% for message in messages %}\
    {{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}\
    {% endfor %}\
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

/// A token for each byte, and the special ones.
const MIN_VOCAB_SIZE: usize = 256 + SPECIAL_TOKENS.len();
const MAX_VOCAB_SIZE: usize = 1 << 24;

/// Learns a byte-level BPE tokenizer of at most `vocab_size` tokens from the documents in `data.paths`, and writes it into
/// the new or empty folder `out`, as transformers would.
///
/// The text is streamed, and memory grows with the number of different words in it.
///
/// # Errors
/// [`Error::Input`] if `vocab_size` has no room for the bytes and the special tokens, if `out` holds files, or if the
/// data is no text.
///
/// # Example
/// ```no_run
/// # use ashloom_train::{RunConfig, data::train_tokenizer};
/// let mut config = RunConfig::default();
/// config.data.paths = vec!["corpus".into()];
/// let tokenizer = train_tokenizer(&config.data, 4096, "tokenizer".as_ref())?;
/// println!("{:?}", tokenizer.encode("Once upon a time")?);
/// # Ok::<(), ashloom_train::Error>(())
/// ```
#[doc(alias = "train_new_from_iterator", alias = "bpe")]
pub fn train_tokenizer(data: &DataSection, vocab_size: usize, out: &Path) -> Result<Tokenizer> {
    if !(MIN_VOCAB_SIZE..=MAX_VOCAB_SIZE).contains(&vocab_size) {
        return Err(Error::Input(format!(
            "--vocab-size is {vocab_size}; give {MIN_VOCAB_SIZE} to 2^24, since each byte and {} special tokens need an id",
            SPECIAL_TOKENS.len()
        )));
    }
    check_output(out)?;
    let options = ReadOptions::new(data, Reading::Current);
    let files = text_files(&data.paths, &options)?;
    let tokenizer = learn(&files, &options, vocab_size)?;

    let json = tokenizer.to_string(true).map_err(cannot_train)?;
    let settings = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_OF_TEXT,
        "chat_template": CHAT_TEMPLATE,
    });
    // Learning takes long, so the folder is checked again. The file that marks it as a tokenizer comes last.
    check_output(out)?;
    let folder = Location::from(out);
    folder.create_folder()?;
    folder
        .join(TOKENIZER_CONFIG_FILE)
        .replace(format!("{settings:#}\n").as_bytes())?;
    folder.join(TOKENIZER_FILE).replace(json.as_bytes())?;
    Tokenizer::from_file(out)
}

fn check_output(out: &Path) -> Result<()> {
    Guard::default().check_folder(out, "--out")?;
    let is_empty_folder = fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_none());
    if out.as_os_str().is_empty() || (out.exists() && !is_empty_folder) {
        return Err(Error::Input(format!(
            "`{}` is no new or empty folder; choose another --out",
            out.display()
        )));
    }
    Ok(())
}

/// The files in `paths`, which must hold documents.
fn text_files(paths: &[PathBuf], options: &ReadOptions) -> Result<Vec<DataFile>> {
    let listing = Listing::new(paths, options)?;
    let contents = Contents::of(&listing.files, options)?;
    let described = describe(&listing.files, &contents);
    let has_token_files = listing
        .files
        .iter()
        .any(|file| file.format == Format::Tokens);
    if has_token_files || !matches!(contents, Contents::Documents(_)) {
        return Err(Error::Input(format!(
            "a tokenizer learns from documents, and the input is {described}; give text, or name a field of the records \
             with --field"
        )));
    }

    say(&format!("reading {described}"));
    if let Some(note) = listing.note() {
        say(&note);
    }
    Ok(listing.files)
}

fn learn(
    files: &[DataFile],
    options: &ReadOptions,
    vocab_size: usize,
) -> Result<tokenizers::Tokenizer> {
    let byte_level = ByteLevel::default().add_prefix_space(false);
    let mut tokenizer = tokenizers::Tokenizer::new(BPE::default());
    tokenizer.with_pre_tokenizer(Some(byte_level));
    tokenizer.with_decoder(Some(byte_level));

    let special_tokens = SPECIAL_TOKENS.map(|token| AddedToken::from(token, true));
    let trainer = BpeTrainer::builder()
        .vocab_size(vocab_size)
        .initial_alphabet(ByteLevel::alphabet().into_iter().collect())
        .special_tokens(special_tokens.to_vec())
        .show_progress(false)
        .build();

    let bytes = Tokenizer::bytes();
    let meter = Meter::default();
    let mut show_progress = meter.progress_updater(files, &Watch::shown(true));
    let mut pieces = PieceReader::new(files, options, &bytes, meter);
    let mut held_back = String::new();
    let mut has_text = false;
    let mut failure = None;
    let texts = iter::from_fn(|| {
        match show_progress().and_then(|()| next_text(&mut pieces, &mut held_back)) {
            Ok(text) => {
                has_text |= text.is_some();
                text
            }
            Err(error) => {
                failure = Some(error);
                None
            }
        }
    });
    tokenizer
        .train(&mut TrainerWrapper::from(trainer), texts.fuse())
        .map_err(cannot_train)?;

    match failure {
        Some(error) => Err(error),
        None if !has_text => Err(Error::Input(
            "the input holds no text; name files that do".into(),
        )),
        None => Ok(tokenizer),
    }
}

/// The next part of a document. It ends where white space starts, so that no word is counted as two.
fn next_text(pieces: &mut PieceReader, held_back: &mut String) -> Result<Option<String>> {
    let Some(piece) = pieces.next()? else {
        return Ok(None);
    };
    // The pieces are cut for the byte tokenizer, so their context has a token for each byte.
    let mut text = std::mem::take(held_back) + &piece.text[piece.context_tokens..];

    if !piece.is_last {
        let without_last_word = text.trim_end_matches(|character: char| !character.is_whitespace());
        let end = without_last_word.trim_end().len();
        if end > 0 {
            *held_back = text.split_off(end);
        }
    }
    Ok(Some(text))
}

fn cannot_train(error: tokenizers::Error) -> Error {
    Error::Input(format!(
        "the tokenizer cannot be trained on this text ({error}); give other text"
    ))
}
