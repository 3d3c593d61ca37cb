//! A tokenizer's special tokens and its chat template, which mostly live in the files beside its
//! `tokenizer.json`.

use std::collections::BTreeMap;

use serde_json::Value;
use tokenizers::{Encoding, Token};

use super::Tokenizer;
use super::answers::ANSWER_MARKER;
use super::chat::{ChatTemplate, Conversation, TemplateSources};
use super::hugging_face::cannot_encode;
use crate::model_files::{
    CHAT_TEMPLATE_JINJA_FILE, CHAT_TEMPLATE_JSON_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE,
    parse_config_in,
};
use crate::reading::Reading;
use crate::{Error, Result, text};

/// The end-of-text tokens to look for when the settings name none, as GPT-2's do not.
const USUAL_END_TOKENS: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"];

impl Tokenizer {
    /// The EOS token that ends a document: `chosen`, by its id or its text, or else the tokenizer's
    /// own if it has one.
    pub(crate) fn end_of_text(&self, chosen: Option<&str>) -> Result<Option<u32>> {
        let parsed = self.parsed()?;
        let id_of = |token: &str| parsed?.token_to_id(token);

        let Some(chosen) = chosen else {
            let named_tokens = self.named_tokens()?;
            let stated = named_tokens.get("eos_token").and_then(|token| id_of(token));
            return Ok(stated.or_else(|| USUAL_END_TOKENS.into_iter().find_map(id_of)));
        };

        let vocab_size = self.vocab_size()?;
        let id = chosen.parse().ok().or_else(|| id_of(chosen));
        match id {
            Some(id) if (id as usize) < vocab_size => Ok(Some(id)),
            _ => Err(Error::Input(format!(
                "the tokenizer has no token `{chosen}` to end documents with; give one's text, or \
                 an id below {vocab_size}"
            ))),
        }
    }

    /// The tokens that `add_special_tokens` puts before a text and after it, such as Llama's BOS.
    pub(crate) fn frame(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        const PLACEHOLDER: u32 = u32::MAX;

        let Some(tokenizer) = self.parsed()? else {
            return Ok((Vec::new(), Vec::new()));
        };

        // Post-process a text of one placeholder, and see what lands on each side of it.
        let placeholder = Token::new(PLACEHOLDER, "a".into(), (0, 1));
        let framed = tokenizer
            .post_process(Encoding::from_tokens(vec![placeholder], 0), None, true)
            .map_err(cannot_encode)?;
        let mut sides = framed.get_ids().split(|&id| id == PLACEHOLDER);
        let before = sides.next().unwrap_or_default();
        let after = sides.next().unwrap_or_default();
        Ok((before.to_vec(), after.to_vec()))
    }

    /// Whether `id` is one of the tokenizer's added tokens, such as `<|im_end|>`.
    pub(crate) fn is_special(&self, id: u32) -> bool {
        let Ok(Some(tokenizer)) = self.parsed() else {
            return false;
        };
        let added_tokens = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added_tokens.contains_key(&id)
    }

    pub(crate) fn chat_template(&self) -> Result<ChatTemplate> {
        let Some(sources) = self.chat_template_sources()? else {
            return Err(Error::Input(String::from(
                "the tokenizer has no chat template; name one that has with --tokenizer, such as \
                 that of the model's instruction-tuned version",
            )));
        };
        let reading = self
            .hugging_face
            .as_ref()
            .map_or(Reading::Current, |own| own.reading);
        ChatTemplate::new(sources, self.named_tokens()?, reading)
    }

    pub(crate) fn has_chat_template(&self) -> Result<bool> {
        Ok(self.chat_template_sources()?.is_some())
    }

    /// The special token with which the chat template ends an answer, such as `<|im_end|>`.
    pub(crate) fn end_of_turn(&self) -> Option<u32> {
        let rendered = self
            .chat_template()
            .ok()?
            .render_with_answers(&Conversation::probe())
            .ok()?;
        let (_, after_answer) = rendered.text.split_once(ANSWER_MARKER)?;
        let first = *self.encode(after_answer.trim_start()).ok()?.first()?;
        self.is_special(first).then_some(first)
    }

    /// The id of the token that the settings name under a key such as `bos_token`.
    pub(crate) fn named_token(&self, key: &str) -> Result<Option<u32>> {
        let (Some(parsed), Some(token)) = (self.parsed()?, self.named_tokens()?.remove(key)) else {
            return Ok(None);
        };
        Ok(parsed.token_to_id(&token))
    }

    /// The templates, from the first of the three files that may hold them.
    fn chat_template_sources(&self) -> Result<Option<TemplateSources>> {
        let files = self.files();
        if let Some(bytes) = files.get(CHAT_TEMPLATE_JINJA_FILE) {
            let default = text::decode(bytes.to_vec(), CHAT_TEMPLATE_JINJA_FILE)?;
            return Ok(Some(TemplateSources {
                default,
                for_tools: None,
            }));
        }

        let tokenizer_config = parse_config_in(&files, TOKENIZER_CONFIG_FILE)?;
        let template_config = parse_config_in(&files, CHAT_TEMPLATE_JSON_FILE)?;
        Ok(templates_in(&tokenizer_config).or_else(|| templates_in(&template_config)))
    }

    /// The text of each token that the settings name, by keys such as `eos_token`.
    fn named_tokens(&self) -> Result<BTreeMap<String, String>> {
        let files = self.files();
        let mut tokens = BTreeMap::new();

        // Where both files name a token, the second wins.
        for file in [SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE] {
            let Value::Object(settings) = parse_config_in(&files, file)? else {
                continue;
            };
            for (key, token) in settings {
                // A token is a string, or an object with the string as its `content`.
                let text = token.as_str().or_else(|| token["content"].as_str());
                if key.ends_with("_token")
                    && let Some(text) = text
                {
                    tokens.insert(key, text.to_owned());
                }
            }
        }
        Ok(tokens)
    }
}

/// The `chat_template` of a JSON file: a string, or a list of named templates.
fn templates_in(config: &Value) -> Option<TemplateSources> {
    let stored = &config["chat_template"];
    let named = |name: &str| {
        let entry = stored
            .as_array()?
            .iter()
            .find(|entry| entry["name"] == name)?;
        entry["template"].as_str()
    };
    Some(TemplateSources {
        default: stored.as_str().or_else(|| named("default"))?.to_owned(),
        for_tools: named("tool_use").map(str::to_owned),
    })
}
