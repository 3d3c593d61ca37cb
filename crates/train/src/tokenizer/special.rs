//! A tokenizer's special tokens.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Tokenizer;
use crate::source::parse_config;
use crate::{Error, Result, text};

pub(super) const SETTINGS_FILE: &str = "tokenizer_config.json";
/// For a tokenizer whose settings name none, as GPT-2's do not.
const USUAL_ENDS: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"];

impl Tokenizer {
    /// One of the tokenizer's JSON files, or null if it has no such file.
    pub(super) fn settings(&self, name: &str) -> Result<Value> {
        let Some(bytes) = self.0.as_ref().and_then(|own| own.files.get(name)) else {
            return Ok(Value::Null);
        };
        parse_config(&text::decode(bytes.to_vec(), name)?, name)
    }

    /// The text of each token that the settings name, such as `eos_token`.
    pub(super) fn named_tokens(&self) -> Result<BTreeMap<String, String>> {
        let files = [
            self.settings("special_tokens_map.json")?,
            self.settings(SETTINGS_FILE)?,
        ];
        let entries = files
            .iter()
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(key, _)| key.ends_with("_token"));
        let text = |token: &Value| {
            Some(
                token
                    .as_str()
                    .or_else(|| token["content"].as_str())?
                    .to_owned(),
            )
        };
        Ok(entries
            .filter_map(|(key, token)| Some((key.clone(), text(token)?)))
            .collect())
    }

    /// The token that ends a document: `chosen`, by its text or its id, or else the tokenizer's own if it has one.
    pub(crate) fn end_of_text(&self, chosen: Option<&str>) -> Result<Option<u32>> {
        let parsed = self.parsed()?;
        let id_of = |token: &str| parsed?.token_to_id(token);
        let Some(chosen) = chosen else {
            let named = self.named_tokens()?.remove("eos_token");
            return Ok(named
                .as_deref()
                .into_iter()
                .chain(USUAL_ENDS)
                .find_map(id_of));
        };
        let vocab_size = self.vocab_size()?;
        match chosen
            .parse()
            .ok()
            .or_else(|| id_of(chosen))
            .filter(|&id| (id as usize) < vocab_size)
        {
            Some(id) => Ok(Some(id)),
            None => Err(Error::Input(format!(
                "the tokenizer has no token `{chosen}` to end documents with; give one's text, or an id below {vocab_size}"
            ))),
        }
    }

    /// The tokens that the tokenizer puts before and after a text, such as Llama's start token.
    pub(crate) fn frame(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let Some(tokenizer) = self.parsed()? else {
            return Ok(Default::default());
        };
        let text = tokenizers::Encoding::from_tokens(
            vec![tokenizers::Token::new(u32::MAX, "a".into(), (0, 1))],
            0,
        );
        let framed = tokenizer
            .post_process(text, None, true)
            .map_err(super::cannot_encode)?;
        let mut sides = framed
            .get_ids()
            .split(|&id| id == u32::MAX)
            .map(<[_]>::to_vec);
        Ok((
            sides.next().unwrap_or_default(),
            sides.next().unwrap_or_default(),
        ))
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        let parsed = self.parsed().ok().flatten();
        parsed.is_some_and(|tokenizer| {
            tokenizer
                .get_added_vocabulary()
                .get_added_tokens_decoder()
                .contains_key(&id)
        })
    }
}
