//! The files that an exported model needs for transformers to load the same tokenizer.

use serde_json::{Map, Value, json};

use super::Tokenizer;
use crate::Result;
use crate::model_files::{Files, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, parse_config_in, put_json};

/// The class of transformers that uses a `tokenizer.json` as it is.
const PLAIN_CLASS: &str = "PreTrainedTokenizerFast";

impl Tokenizer {
    /// The files that transformers needs, besides or in place of [`Tokenizer::files`], to give a text
    /// the same ids for a model of `model_type`.
    pub(crate) fn files_for_export(&self, model_type: &str) -> Result<Files> {
        let mut files = Files::new();
        if self.is_bytes() {
            put_json(&mut files, TOKENIZER_FILE, &byte_tokenizer_json());
        }

        let stored = parse_config_in(&self.files(), TOKENIZER_CONFIG_FILE)?;
        let mut settings = stored.clone();
        // Without a class, transformers would take the model type's usual one, which may have other
        // rules and special tokens than this tokenizer.
        let is_gpt2s_own = model_type == "gpt2" && self.files().contains_key("merges.txt");
        if settings["tokenizer_class"].is_null() && !is_gpt2s_own && self.parsed().is_ok() {
            settings["tokenizer_class"] = PLAIN_CLASS.into();
            if self.named_token("eos_token")?.is_none()
                && let Some(end) = self.end_of_text(None)?
            {
                settings["eos_token"] = self.decode(&[end])?.into();
            }
        }

        // For a Qwen2, transformers 5 distrusts the stated class and builds Qwen's own tokenizer from
        // the vocabulary. It trusts the class where there is an `auto_map`, even an empty one.
        let class = settings["tokenizer_class"].as_str().unwrap_or_default();
        if model_type == "qwen2" && !class.starts_with("Qwen2") && settings["auto_map"].is_null() {
            settings["auto_map"] = json!({"AutoTokenizer": [null, null]});
        }

        if settings != stored {
            put_json(&mut files, TOKENIZER_CONFIG_FILE, &settings);
        }
        Ok(files)
    }
}

/// The byte tokenizer as a `tokenizer.json`: byte-level BPE with no merges.
fn byte_tokenizer_json() -> Value {
    // As in GPT-2's vocabulary, a printable byte is spelled as itself, and the other bytes as the
    // characters from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let mut vocab = Map::new();
    for byte in 0..=u8::MAX {
        let is_printable = matches!(byte, 33..=126 | 161..=172 | 174..);
        if is_printable {
            vocab.insert(char::from(byte).to_string(), byte.into());
        } else if let Some(stand_in) = stand_ins.next() {
            vocab.insert(stand_in.to_string(), byte.into());
        }
    }

    let byte_level = json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": false,
        "use_regex": false,
    });
    json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

#[test]
fn the_exported_byte_tokenizer_gives_bytes() {
    let files = Tokenizer::bytes().files_for_export("llama").unwrap();
    let exported = Tokenizer::from_model_files(&files, &"exported".into()).unwrap();

    let text: String = ('\0'..'\u{900}').chain(['🦀']).collect();
    let ids = exported.encode(&text).unwrap();
    assert_eq!(ids, Tokenizer::bytes().encode(&text).unwrap());
    assert_eq!(exported.decode(&ids).unwrap(), text);
}
