//! A tokenizer's files, and the `tokenizer.json` among them, which is parsed at its first use.
//!
//! Parsing can take more memory than all the rest of a conversion, and a conversion only copies the
//! files.

use std::sync::OnceLock;

use tokenizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};

use crate::hub::HubName;
use crate::model_files::{Files, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, parse_config_in};
use crate::reading::Reading;
use crate::{Error, Result, text};

pub(super) struct HuggingFaceTokenizer {
    /// Always has a `tokenizer.json`.
    pub files: Files,
    /// The commit that the files came from, if they were asked for by a name on the Hub.
    pub pinned: Option<HubName>,
    /// The path or URL of the `tokenizer.json`.
    pub origin: String,
    pub reading: Reading,
    parsed: OnceLock<Result<tokenizers::Tokenizer, String>>,
}

impl HuggingFaceTokenizer {
    pub(super) fn new(files: Files, origin: String, pinned: Option<HubName>) -> Self {
        Self {
            files,
            pinned,
            origin,
            reading: Reading::Current,
            parsed: OnceLock::new(),
        }
    }

    pub(super) fn for_reading(&self, reading: Reading) -> Self {
        Self {
            reading,
            ..Self::new(self.files.clone(), self.origin.clone(), self.pinned.clone())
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
        if self.reading == Reading::Current {
            self.undo_legacy_prefix(&mut tokenizer)?;
        }
        Ok(tokenizer)
    }

    /// Llama 2's `tokenizer.json` puts a `▁` before the text after every special token. Unless its
    /// settings say `legacy`, transformers puts one only before the start of the whole text.
    fn undo_legacy_prefix(
        &self,
        tokenizer: &mut tokenizers::Tokenizer,
    ) -> Result<(), tokenizers::Error> {
        let settings = parse_config_in(&self.files, TOKENIZER_CONFIG_FILE).unwrap_or_default();
        let class = settings["tokenizer_class"].as_str().unwrap_or_default();
        let is_prepend = |step: &NormalizerWrapper| matches!(step, NormalizerWrapper::Prepend(_));
        let prepends = match tokenizer.get_normalizer() {
            Some(NormalizerWrapper::Sequence(steps)) => steps.as_ref().iter().any(is_prepend),
            _ => false,
        };
        if !prepends || !class.starts_with("LlamaTokenizer") || settings["legacy"] == true {
            return Ok(());
        }

        let scheme = if settings["add_prefix_space"] == false {
            PrependScheme::Never
        } else {
            PrependScheme::First
        };
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        Ok(())
    }
}

pub(super) fn cannot_encode(error: tokenizers::Error) -> Error {
    Error::Input(format!(
        "the tokenizer cannot encode the text ({error}); use one with a token for unknown words"
    ))
}
