//! A source whose weights are stored in a Hugging Face folder or a checkpoint.
//!
//! A checkpoint records all that a source knows: the configuration and [`ModelRecord`] in its
//! manifest's metadata, and the companion files as attachments. A model can therefore be resumed or
//! exported without the folder that it first came from.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::Model;
use ashloom_parallel::Weights;
use ashloom_store::{Budget, Checkpoint, Dtype, Location, Published};
use serde::Deserialize;
use serde_json::{Value, json};

use super::base_source::{BaseSource, Expected};
use super::{MODEL, ModelSource};
use crate::config::DpoSection;
use crate::hub::HubName;
use crate::lora::{ADAPTERS, adapters_in};
use crate::model_files::{Files, GENERATION_FILE, RUN, TOKENIZER_FILES, is_companion, read_files};
use crate::{Result, Tokenizer};

/// The key of a manifest's metadata that holds the [`ModelRecord`].
const ABOUT_MODEL: &str = "about_model";

/// What a checkpoint records of its model besides the configuration.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelRecord {
    context_len: Option<usize>,
    published_dtype: Option<Dtype>,
    /// The byte tokenizer has no files to recognize it by.
    byte_tokenizer: bool,
    /// The commit on the Hugging Face Hub that the weights descend from.
    hub: Option<String>,
    /// Absent from the checkpoints of the first release.
    end_tokens: Option<BTreeSet<u32>>,
    dpo: Option<DpoSection>,
}

impl ModelSource {
    /// This model with the weights and the companion files of a Hugging Face folder.
    pub(crate) fn published_in(mut self, folder: Location) -> Result<Self> {
        self = self.with_files_of(&folder)?;
        let published = Published::open(folder.clone(), Budget::default())?;
        self.published_dtype = dtype_of_largest_weight(&published, &self.model);
        self.weights = Weights::Published(folder);
        Ok(self)
    }

    /// Takes the tokenizer and the generation settings from a Hugging Face folder.
    pub(crate) fn with_files_of(mut self, folder: &Location) -> Result<Self> {
        let companions = TOKENIZER_FILES.into_iter().chain([GENERATION_FILE]);
        self.files = read_files(folder, companions)?;
        self.tokenizer = Tokenizer::from_model_files(&self.files, folder);
        Ok(self)
    }

    /// This model with the weights, the tokenizer and all else that `checkpoint` records of it. Any base is yet
    /// to be found, by [`ModelSource::with_base_at`].
    pub(crate) fn saved_in(mut self, checkpoint: &Checkpoint) -> Result<Self> {
        let manifest = checkpoint.manifest();
        let folder = checkpoint.folder();

        self.files = Files::new();
        for name in manifest.attachment_names() {
            if is_companion(name)
                && let Some(bytes) = checkpoint.attachment(name)?
            {
                self.files.insert(name.to_owned(), bytes.into());
            }
        }

        let record = match manifest.metadata.get(ABOUT_MODEL) {
            Some(json) => ModelRecord::deserialize(json).unwrap_or_default(),
            None => ModelRecord::default(),
        };
        self.tokenizer = if record.byte_tokenizer {
            Some(Tokenizer::bytes())
        } else {
            Tokenizer::from_model_files(&self.files, folder)
        };
        let context_len = record.context_len.unwrap_or(self.context_len);
        self.context_len = context_len.clamp(1, self.model.max_positions());
        self.published_dtype = record.published_dtype;
        self.pinned = record.hub.as_deref().and_then(HubName::parse);
        self.end_tokens = match (record.end_tokens, &self.tokenizer) {
            (Some(recorded), _) => recorded,
            // Such a run may have been on conversations, and a stop token too many does no harm.
            (None, Some(tokenizer)) if manifest.metadata.contains_key(RUN) => {
                tokenizer.end_of_turn().into_iter().collect()
            }
            (None, _) => BTreeSet::new(),
        };
        self.weights = Weights::Checkpoint(folder.clone());
        self.dpo = record.dpo;

        // A resumed run has its adapters already, perhaps with another dropout.
        if self.adapters.is_none()
            && let Some(adapters) = adapters_in(checkpoint)?
        {
            self.adapters = Some(adapters);
            self.rebuild()?;
        }
        self.has_stored_adapters = self.adapters.is_some();
        self.base = manifest.base.as_ref().map(|base| BaseSource {
            name: base.name.clone(),
            expected: Some(Expected {
                digest: base.digest.clone(),
                model: self.model.clone(),
            }),
        });
        Ok(self)
    }

    /// The entries of a checkpoint's metadata that describe this model.
    pub(crate) fn metadata(&self, context_len: usize) -> BTreeMap<String, Value> {
        let byte_tokenizer = self
            .tokenizer()
            .is_some_and(|tokenizer| tokenizer.is_bytes());
        let mut record = json!({
            "context_len": context_len,
            "published_dtype": self.published_dtype,
            "byte_tokenizer": byte_tokenizer,
            "hub": self.pinned.as_ref().map(HubName::to_string),
            "end_tokens": self.end_tokens,
        });
        if let Some(dpo) = &self.dpo {
            record["dpo"] = json!(dpo);
        }

        let mut metadata = BTreeMap::from([
            (MODEL.to_owned(), self.config.clone()),
            (ABOUT_MODEL.to_owned(), record),
        ]);
        if let Some(adapters) = &self.adapters {
            metadata.insert(ADAPTERS.to_owned(), json!(adapters));
        }
        metadata
    }
}

/// The type that stands for a published model as a whole. Quantized weights, and buffers such as a
/// stored causal mask, have other types and do not count.
fn dtype_of_largest_weight(published: &Published, model: &Model) -> Option<Dtype> {
    let is_buffer = |name: &str| {
        let forms = model.published_forms();
        forms.buffers.iter().any(|buffer| buffer.matches(name))
    };
    let (largest, _) = published
        .tensors()
        .filter(|&(name, _)| {
            published.dtype(name).is_ok() && !published.is_quantized(name) && !is_buffer(name)
        })
        .max_by_key(|&(_, shape)| shape.iter().product::<usize>())?;
    published.dtype(largest).ok()
}
