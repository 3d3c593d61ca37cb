//! Text to token ids and back.
//!
//! A [`Tokenizer`] is either a Hugging Face `tokenizer.json` (`hugging_face`) or one token per
//! byte. This file has encoding and decoding. The other methods are in `load` (from a path or the
//! Hub), `special` (special tokens and the chat template) and `export` (files for transformers).
//!
//! A text must get the ids that transformers gives it, so that a model sees the same tokens here as
//! where it was trained or will be served.

mod answers;
pub(crate) mod chat;
mod export;
mod hugging_face;
mod jinja;
mod load;
mod python_json;
mod special;
pub(crate) mod text_stream;

use std::ops::Range;
use std::sync::Arc;

use ashloom_core::Model;
use hugging_face::{HuggingFaceTokenizer, cannot_encode};

use crate::hub::HubName;
use crate::model_files::{Files, TOKENIZER_FILE};
use crate::reading::Reading;
use crate::{Error, Result};

/// Turns text into token ids and back. Clones share one parsed tokenizer.
///
/// ```
/// use ashloom_train::Tokenizer;
///
/// let tokenizer = Tokenizer::bytes();
/// let ids = tokenizer.encode("hi")?;
/// assert_eq!(ids, [104, 105]);
/// assert_eq!(tokenizer.decode(&ids)?, "hi");
/// # Ok::<(), ashloom_train::Error>(())
/// ```
#[doc(alias = "AutoTokenizer")]
#[derive(Clone)]
pub struct Tokenizer {
    /// `None` for the byte tokenizer.
    hugging_face: Option<Arc<HuggingFaceTokenizer>>,
}

impl Tokenizer {
    /// The name that users give the byte tokenizer.
    pub(crate) const BYTES: &str = "bytes";

    /// One token per byte of UTF-8.
    pub fn bytes() -> Self {
        Self { hugging_face: None }
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = self.parsed()? else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let encoding = tokenizer.encode_fast(text, false).map_err(cannot_encode)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// [`Tokenizer::encode`], with the bytes of `text` that each token stands for.
    pub(crate) fn encode_with_spans(&self, text: &str) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let Some(tokenizer) = self.parsed()? else {
            let spans = (0..text.len()).map(|byte| byte..byte + 1).collect();
            return Ok((self.encode(text)?, spans));
        };
        let encoding = tokenizer.encode(text, false).map_err(cannot_encode)?;
        let offsets = encoding.get_offsets();
        let spans = offsets.iter().map(|&(start, end)| start..end).collect();
        Ok((encoding.get_ids().to_vec(), spans))
    }

    /// The text of `ids`. Bytes that form no character become U+FFFD, and unknown ids are left out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Some(tokenizer) = self.parsed()? else {
            let bytes: Vec<u8> = ids.iter().filter_map(|&id| id.try_into().ok()).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        tokenizer
            .decode(ids, false)
            .map_err(|error| Error::Input(format!("the tokenizer cannot decode: {error}")))
    }

    /// Whether [`Tokenizer::decode`] gives the text back. Without a decoder it only lists the tokens.
    pub(crate) fn has_decoder(&self) -> Result<bool> {
        Ok(self
            .parsed()?
            .is_none_or(|tokenizer| tokenizer.get_decoder().is_some()))
    }

    /// How many bytes of text a token stands for. A special token stands for none.
    pub(crate) fn byte_len(&self, id: u32) -> Result<usize> {
        let Some(tokenizer) = self.parsed()? else {
            return Ok(1);
        };
        let added_tokens = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        if added_tokens.get(&id).is_some_and(|token| token.special) {
            return Ok(0);
        }

        let text = self.decode(&[id])?;
        if text.contains(char::REPLACEMENT_CHARACTER) {
            // The token has part of a character. It is spelled `<0xC3>`, or with one character for each byte.
            let spelling = tokenizer.id_to_token(id).unwrap_or_default();
            return Ok(if spelling.starts_with("<0x") {
                1
            } else {
                spelling.chars().count()
            });
        }
        // Some decoders drop the space at the start of a text, so the token is measured after itself.
        Ok(self.decode(&[id, id])?.len().saturating_sub(text.len()))
    }

    /// One more than the largest id, added tokens included.
    pub fn vocab_size(&self) -> Result<usize> {
        let Some(tokenizer) = self.parsed()? else {
            return Ok(256);
        };
        let largest_id = tokenizer.get_vocab(true).into_values().max();
        Ok(largest_id.map_or(0, |id| id as usize + 1))
    }

    /// Refuses a model that lacks an embedding for some id. A larger vocabulary is fine.
    pub(crate) fn check_fits(&self, model: &Model) -> Result<()> {
        let tokenizer_ids = self.vocab_size()?;
        let model_ids = model.vocab_size();
        if tokenizer_ids <= model_ids {
            return Ok(());
        }
        Err(Error::Input(format!(
            "the tokenizer has {tokenizer_ids} ids and the model only {model_ids}; use the model's \
             own tokenizer, or grow the vocabulary with --set model.vocab_size={tokenizer_ids}"
        )))
    }

    /// Whether each token of `other` has the same id here. Further tokens make no difference.
    pub(crate) fn has_ids_of(&self, other: &Self) -> Result<bool> {
        if self.files().get(TOKENIZER_FILE) == other.files().get(TOKENIZER_FILE) {
            return Ok(true);
        }
        let (Some(own), Some(parsed_other)) = (self.parsed()?, other.parsed()?) else {
            // One is the byte tokenizer, and the other may be its export.
            let probe = "Aa 0\n\u{e9}";
            return Ok(self.encode(probe)? == other.encode(probe)?);
        };
        let vocabulary = parsed_other.get_vocab(true);
        Ok(vocabulary
            .iter()
            .all(|(token, &id)| own.token_to_id(token) == Some(id)))
    }

    /// The same tokenizer, as a run that reads its data by these rules has it.
    pub(crate) fn for_reading(self, reading: Reading) -> Self {
        match &self.hugging_face {
            Some(own) if own.reading != reading => Self {
                hugging_face: Some(Arc::new(own.for_reading(reading))),
            },
            _ => self,
        }
    }

    pub(crate) fn is_bytes(&self) -> bool {
        self.hugging_face.is_none()
    }

    /// The commit that the tokenizer came from, if it was asked for by its name on the Hub.
    pub(crate) fn pinned(&self) -> Option<&HubName> {
        self.hugging_face.as_ref()?.pinned.as_ref()
    }

    /// The path or URL of the `tokenizer.json`. The byte tokenizer has none.
    pub(crate) fn origin(&self) -> Option<&str> {
        Some(&self.hugging_face.as_ref()?.origin)
    }

    /// The files that the tokenizer came with. The byte tokenizer has none.
    pub(crate) fn files(&self) -> Files {
        match &self.hugging_face {
            Some(tokenizer) => tokenizer.files.clone(),
            None => Files::new(),
        }
    }

    /// The parsed `tokenizer.json`, or `None` for the byte tokenizer.
    fn parsed(&self) -> Result<Option<&tokenizers::Tokenizer>> {
        match &self.hugging_face {
            Some(tokenizer) => Ok(Some(tokenizer.parsed()?)),
            None => Ok(None),
        }
    }
}
