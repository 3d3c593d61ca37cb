//! The small files that come with a Hugging Face model: its configuration, its generation settings
//! and its tokenizer.
//!
//! The generation settings and the tokenizer's files are the model's *companions*. Ashloom reads
//! only parts of them, and carries them byte for byte into checkpoints and exports.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_store::Location;
use serde_json::{Value, json};

use crate::{Error, Result, text};

/// The key of a manifest's metadata that holds the state of the run, if a trainer wrote the checkpoint.
pub(crate) const RUN: &str = "run";

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE_JINJA_FILE: &str = "chat_template.jinja";
pub(crate) const CHAT_TEMPLATE_JSON_FILE: &str = "chat_template.json";
/// Every file that a tokenizer may have. Only [`TOKENIZER_FILE`] is required.
pub(crate) const TOKENIZER_FILES: [&str; 9] = [
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    CHAT_TEMPLATE_JINJA_FILE,
    CHAT_TEMPLATE_JSON_FILE,
];

/// Where transformers saves the chat template for conversations with tools.
pub(crate) const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

pub(crate) const MAX_COMPANION_BYTES: u64 = 256 << 20;

/// The contents of small files by name, kept as they came.
pub(crate) type Files = BTreeMap<String, Arc<[u8]>>;

/// Whether `name` is the generation settings or one of a tokenizer's files.
pub(crate) fn is_companion(name: &str) -> bool {
    name == GENERATION_FILE || TOKENIZER_FILES.contains(&name)
}

/// Reads each of the files `names` that `folder` has.
pub(crate) fn read_files<'a>(
    folder: &Location,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<Files> {
    let present = folder.list()?;
    let mut files = Files::new();
    for name in names {
        if present.iter().any(|present| present == name) {
            let bytes = folder.join(name).read(MAX_COMPANION_BYTES)?;
            files.insert(name.to_owned(), bytes.into());
        }
    }
    fold_in_tool_template(folder, &mut files)?;
    Ok(files)
}

/// A checkpoint has no subfolders, so a template for tools moves into the tokenizer's settings, as
/// one of a list of named templates. transformers reads that form too.
fn fold_in_tool_template(folder: &Location, files: &mut Files) -> Result<()> {
    let tool_file = folder.join(TOOL_TEMPLATE_FILE);
    let Some(default) = files.get(CHAT_TEMPLATE_JINJA_FILE) else {
        return Ok(());
    };
    if !tool_file.is_file()? {
        return Ok(());
    }

    let default = text::decode(default.to_vec(), CHAT_TEMPLATE_JINJA_FILE)?;
    let for_tools = text::decode(tool_file.read(MAX_COMPANION_BYTES)?, TOOL_TEMPLATE_FILE)?;
    let mut settings = parse_config_in(files, TOKENIZER_CONFIG_FILE)?;
    settings["chat_template"] = json!([
        {"name": "default", "template": default},
        {"name": "tool_use", "template": for_tools},
    ]);
    files.remove(CHAT_TEMPLATE_JINJA_FILE);
    put_json(files, TOKENIZER_CONFIG_FILE, &settings);
    Ok(())
}

/// Sets the file `name` to indented JSON.
pub(crate) fn put_json(files: &mut Files, name: &str, json: &Value) {
    files.insert(name.to_owned(), format!("{json:#}\n").into_bytes().into());
}

/// Parses settings that must be a JSON object. `origin` is what messages call the file.
pub(crate) fn parse_config(json: &str, origin: &str) -> Result<Value> {
    match serde_json::from_str(json) {
        Ok(config @ Value::Object(_)) => Ok(config),
        Ok(_) => Err(Error::Input(format!(
            "{origin} must hold a JSON object, as a Hugging Face {CONFIG_FILE} does"
        ))),
        Err(error) => Err(Error::Input(format!(
            "{origin} is not valid JSON ({error}); correct it there"
        ))),
    }
}

/// The JSON object in the file `name`, or null if `files` has no such file.
pub(crate) fn parse_config_in(files: &Files, name: &str) -> Result<Value> {
    let Some(bytes) = files.get(name) else {
        return Ok(Value::Null);
    };
    let json = text::decode(bytes.to_vec(), name)?;
    parse_config(&json, name)
}
