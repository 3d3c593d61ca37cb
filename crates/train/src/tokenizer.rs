use std::path::Path;
use std::sync::Arc;

use ashloom_core::Model;

use crate::{Error, Result, text};

/// Turns text into token ids and back.
#[derive(Clone)]
pub struct Tokenizer(Option<Arc<FromFile>>);

struct FromFile {
    tokenizer: tokenizers::Tokenizer,
    json: String,
}

impl Tokenizer {
    pub(crate) const BYTES: &str = "bytes";
    pub(crate) const FILE_NAME: &str = "tokenizer.json";

    /// One token per byte of UTF-8.
    pub fn bytes() -> Self {
        Self(None)
    }

    /// Reads a Hugging Face `tokenizer.json`, or the one in a folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = if path.as_ref().is_dir() { path.as_ref().join(Self::FILE_NAME) } else { path.as_ref().to_owned() };
        Self::from_json(text::read(&path, 1 << 30, "check that it is a tokenizer.json")?, &path)
    }

    /// `bytes`, or a path.
    pub fn named(name: &str) -> Result<Self> {
        match name {
            Self::BYTES => Ok(Self::bytes()),
            path if Path::new(path).exists() => Self::from_file(path),
            _ => Err(Error::Input(format!(
                "there is no tokenizer `{name}`; give `bytes` or the path of a tokenizer.json"
            ))),
        }
    }

    pub(crate) fn from_json(json: String, origin: &Path) -> Result<Self> {
        let invalid = |error| {
            Error::Input(format!("{} is no tokenizer ({error}); give a Hugging Face tokenizer.json", origin.display()))
        };
        let mut tokenizer: tokenizers::Tokenizer = json.parse().map_err(invalid)?;
        // A file may ask to cut or pad each text, which would silently lose most of a corpus.
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self(Some(Arc::new(FromFile { tokenizer, json }))))
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_as(text, false)
    }

    /// With `is_prompt`, adds the special tokens that the tokenizer puts around a text.
    pub(crate) fn encode_as(&self, text: &str, is_prompt: bool) -> Result<Vec<u32>> {
        let Some(file) = &self.0 else { return Ok(text.bytes().map(u32::from).collect()) };
        let encoding = file.tokenizer.encode_fast(text, is_prompt);
        Ok(encoding
            .map_err(|error| Error::Input(format!("the tokenizer cannot encode the text: {error}")))?
            .get_ids()
            .to_vec())
    }

    /// The text of `ids`. Bytes that form no character become U+FFFD, and unknown ids are left out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.0 {
            Some(file) => file
                .tokenizer
                .decode(ids, false)
                .map_err(|error| Error::Input(format!("the tokenizer cannot decode: {error}"))),
            None => {
                Ok(String::from_utf8_lossy(&ids.iter().filter_map(|&id| u8::try_from(id).ok()).collect::<Vec<_>>())
                    .into_owned())
            }
        }
    }

    /// One more than the largest id.
    pub fn vocab_size(&self) -> usize {
        self.0
            .as_ref()
            .map_or(256, |file| file.tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1))
    }

    /// The file's contents, or `None` for bytes.
    pub(crate) fn json(&self) -> Option<&str> {
        self.0.as_ref().map(|file| file.json.as_str())
    }

    pub(crate) fn check_fits(&self, model: &Model) -> Result<()> {
        let (own, of_model) = (self.vocab_size(), model.vocab_size());
        if own <= of_model {
            return Ok(());
        }
        Err(Error::Input(format!(
            "the tokenizer has {own} ids and the model only {of_model}; use the model's own tokenizer, \
             or for fresh weights add --set model.vocab_size={own}"
        )))
    }
}
