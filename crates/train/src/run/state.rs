//! What a checkpoint holds for a run, besides its tensors.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ashloom_store::Checkpoint;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, ModelSource, Result, RunConfig, Tokenizer};

/// Keys of the manifest's metadata.
pub(crate) const MODEL: &str = "model";
const RUN: &str = "run";
const TOKENIZER: &str = "tokenizer";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunState {
    /// The last step taken.
    pub step: u64,
    /// The data position: how many samples of the order were used.
    pub samples: u64,
    pub tokens: u64,
    /// Steps in a row whose gradient was not finite.
    pub skips: u64,
    pub loss: Option<f64>,
    pub val_loss: Option<f64>,
    pub config: RunConfig,
    /// The training data's fingerprint.
    pub data: String,
    /// The longest sequence that the weights are known to handle well.
    pub context_len: usize,
    pub stop_tokens: Vec<u32>,
    /// Each accepted change of settings, with the step that it followed.
    pub changes: Vec<(u64, String)>,
    /// The checkpoint that this run last branched or rolled back from.
    pub origin: Option<PathBuf>,
    /// Each hook's own state, by its name.
    pub hooks: BTreeMap<String, Value>,
}

impl RunState {
    /// `None` for a checkpoint that the trainer did not write.
    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let state = checkpoint.manifest().metadata.get(RUN).map(Self::deserialize).transpose();
        state.map_err(|error| {
            Error::Input(format!(
                "{} holds a run that this release cannot read ({error}); upgrade Ashloom",
                checkpoint.folder().display()
            ))
        })
    }

    /// The manifest's metadata for a checkpoint of this state.
    pub(crate) fn metadata(&self, source: &ModelSource) -> Result<BTreeMap<String, Value>> {
        let state =
            serde_json::to_value(self).map_err(|error| Error::Input(format!("the run cannot be recorded: {error}")))?;
        let tokenizer =
            source.tokenizer().map(|own| if own.json().is_some() { Tokenizer::FILE_NAME } else { Tokenizer::BYTES });
        Ok([(MODEL, source.config().clone()), (RUN, state), (TOKENIZER, tokenizer.into())]
            .map(|(key, value)| (key.into(), value))
            .into())
    }
}

pub(crate) fn saved_tokenizer(checkpoint: &Checkpoint) -> Result<Option<Tokenizer>> {
    if checkpoint.manifest().metadata.get(TOKENIZER).and_then(Value::as_str) == Some(Tokenizer::BYTES) {
        return Ok(Some(Tokenizer::bytes()));
    }
    let parse = |json: Vec<u8>| Tokenizer::from_json(String::from_utf8_lossy(&json).into_owned(), checkpoint.folder());
    checkpoint.attachment(Tokenizer::FILE_NAME)?.map(parse).transpose()
}
