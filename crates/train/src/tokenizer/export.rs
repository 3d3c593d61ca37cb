//! The files that an exported model needs for transformers to load the same tokenizer.

use serde_json::{Map, Value, json};

use super::Tokenizer;
use crate::model_files::{Files, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE};

impl Tokenizer {
    /// What transformers needs, besides [`Tokenizer::files`], to give a text the same ids.
    pub(crate) fn files_for_export(&self) -> Files {
        let mut files = Files::new();
        let mut add = |name: &str, json: Value| {
            files.insert(name.to_owned(), json.to_string().into_bytes().into());
        };

        if self.is_bytes() {
            add(TOKENIZER_FILE, byte_tokenizer_json());
        }
        // Given a lone `tokenizer.json`, transformers would take the model type's usual tokenizer
        // class, with special tokens that this tokenizer lacks.
        if self.files().len() <= 1 {
            let config = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
            add(TOKENIZER_CONFIG_FILE, config);
        }
        files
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
    let files = Tokenizer::bytes().files_for_export();
    let exported = Tokenizer::from_model_files(&files, &"exported".into()).unwrap();

    let text: String = ('\0'..'\u{900}').chain(['🦀']).collect();
    let ids = exported.encode(&text).unwrap();
    assert_eq!(ids, Tokenizer::bytes().encode(&text).unwrap());
    assert_eq!(exported.decode(&ids).unwrap(), text);
}
