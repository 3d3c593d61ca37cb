//! A tokenizer's files, and the `tokenizer.json` among them, which is parsed at its first use.
//!
//! Parsing can take more memory than all the rest of a conversion, and a conversion only copies the
//! files.

use std::sync::OnceLock;

use crate::hub::HubName;
use crate::model_files::{Files, TOKENIZER_FILE};
use crate::{Error, Result, text};

pub(super) struct HuggingFaceTokenizer {
    /// Always has a `tokenizer.json`.
    pub files: Files,
    /// The commit that the files came from, if they were asked for by a name on the Hub.
    pub pinned: Option<HubName>,
    /// What messages call the `tokenizer.json`.
    origin: String,
    parsed: OnceLock<Result<tokenizers::Tokenizer, String>>,
}

impl HuggingFaceTokenizer {
    pub(super) fn new(files: Files, origin: String, pinned: Option<HubName>) -> Self {
        Self {
            files,
            pinned,
            origin,
            parsed: OnceLock::new(),
        }
    }

    pub(super) fn parsed(&self) -> Result<&tokenizers::Tokenizer> {
        let parsed = self
            .parsed
            .get_or_init(|| self.parse().map_err(|error| error.to_string()));
        parsed.as_ref().map_err(|error| {
            Error::Input(format!(
                "{} is no tokenizer ({error}); give a Hugging Face tokenizer.json",
                self.origin
            ))
        })
    }

    fn parse(&self) -> Result<tokenizers::Tokenizer, tokenizers::Error> {
        let json = text::decode(self.files[TOKENIZER_FILE].to_vec(), &self.origin)?;
        let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
        // A file may ask to cut or pad each text, which would silently lose most of a corpus.
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(tokenizer)
    }
}

pub(super) fn cannot_encode(error: tokenizers::Error) -> Error {
    Error::Input(format!(
        "the tokenizer cannot encode the text ({error}); use one with a token for unknown words"
    ))
}
