//! The sections that name data.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::lenient::{one_or_many, text_or_number};
use super::post_training::is_default;

/// `[data]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DataSection {
    /// Files and folders, joined in this order.
    #[serde(deserialize_with = "one_or_many")]
    pub paths: Vec<PathBuf>,
    /// `bytes`, the path of a `tokenizer.json`, or a name on the hub; by default the model's own.
    pub tokenizer: Option<String>,
    /// The field or column of a record that holds a document. By default it is `text`, unless the records have
    /// another known shape.
    pub field: Option<String>,
    /// How the files are read; by default as their names say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<DataFormat>,
    /// What the records are; by default as their fields say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<RecordShape>,
    /// The token after each document, as its text or its id; by default the tokenizer's own.
    #[serde(deserialize_with = "text_or_number")]
    pub end_of_text: Option<String>,
    /// Where tokenized text is kept; by default `ASHLOOM_CACHE`, or else `~/.cache/ashloom`.
    pub cache: Option<PathBuf>,
    /// The fraction held out from the end of the data, or of each source.
    pub validation: f64,
    /// A token id that ends a document. Attention and positions start anew after it.
    pub document_end: Option<u32>,
    /// A mixture, in place of `paths`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub source: Vec<MixtureSource>,
}

/// A way to read a file, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DataFormat {
    /// One document of plain text, even if it looks structured.
    Text,
    /// JSON Lines, or a JSON array of records.
    #[serde(alias = "jsonl")]
    Json,
    /// Comma-separated values, with a header.
    Csv,
    /// Tab-separated values, with a header.
    Tsv,
    /// Apache Parquet.
    Parquet,
    /// An Arrow stream or file.
    Arrow,
    /// Token ids, of 16 bits unless the file has a header or an index.
    Uint16,
    /// Token ids, of 32 bits unless the file has a header or an index.
    Uint32,
    /// Token ids, of 64 bits unless the file has a header or an index.
    Uint64,
}

/// What the fields of a record stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RecordShape {
    /// A document in `text`.
    Text,
    /// A conversation in `messages`.
    Messages,
    /// A `prompt`, and its `completion` or `response`.
    Completion,
    /// A conversation in `conversations`, as ShareGPT has them.
    Sharegpt,
    /// An `instruction`, an optional `input` and an `output`.
    Alpaca,
    /// A list of `segments`, each a `text` and a `label` that says whether it is trained.
    Segments,
    /// Token ids in `input_ids`, with or without `labels` or a mask.
    Tokens,
    /// A `chosen` and a `rejected` answer to one `prompt`, for preference tuning.
    Preference,
}

/// `[[data.source]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MixtureSource {
    /// Its name in messages and metrics.
    pub name: String,
    /// Files and folders, joined in this order.
    #[serde(deserialize_with = "one_or_many")]
    pub paths: Vec<PathBuf>,
    /// Its share of the samples, relative to the other weights. At 0 it is not read.
    pub weight: f64,
    /// Replaces `data.field`.
    pub field: Option<String>,
    /// Replaces `data.format`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<DataFormat>,
    /// Replaces `data.shape`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<RecordShape>,
}

impl MixtureSource {
    /// A source of these files.
    pub fn new(
        name: &str,
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        weight: f64,
    ) -> Self {
        Self {
            name: name.into(),
            paths: paths.into_iter().map(Into::into).collect(),
            weight,
            field: None,
            format: None,
            shape: None,
        }
    }
}

/// `[eval]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EvalSection {
    /// Steps between validations; 0 leaves only the one at the last step, which covers all held-out data.
    pub every: u64,
    /// Batches in each of the others, spread evenly over the held-out data.
    pub batches: u64,
    /// Files and folders to measure `val_loss` on, in place of a part that is held out of the training data.
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub paths: Vec<PathBuf>,
    /// Further data to validate on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub set: Vec<EvalSet>,
    /// Ends the run after this many validations in a row without a new lowest `val_loss`, and keeps the best step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patience: Option<u64>,
    /// Prompts whose likeliest continuations are logged at each validation.
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub sample: Vec<String>,
    /// The most tokens in such a continuation; by default 64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample_tokens: Option<usize>,
    /// Whether those prompts are a user's messages, to be put through the chat template.
    #[serde(skip_serializing_if = "is_default")]
    pub sample_chat: bool,
}

impl Default for EvalSection {
    fn default() -> Self {
        Self {
            every: 250,
            batches: 20,
            paths: Vec::new(),
            set: Vec::new(),
            patience: None,
            sample: Vec::new(),
            sample_tokens: None,
            sample_chat: false,
        }
    }
}

/// `[[eval.set]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct EvalSet {
    /// Its loss is logged as `val_loss/NAME`.
    pub name: String,
    /// Files and folders, joined in this order.
    #[serde(deserialize_with = "one_or_many")]
    pub paths: Vec<PathBuf>,
    /// Replaces `data.field`.
    pub field: Option<String>,
    /// Replaces `data.format`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<DataFormat>,
    /// Replaces `data.shape`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<RecordShape>,
}

impl EvalSet {
    /// A validation set of these files.
    pub fn new(name: &str, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self {
            name: name.into(),
            paths: paths.into_iter().map(Into::into).collect(),
            field: None,
            format: None,
            shape: None,
        }
    }
}
