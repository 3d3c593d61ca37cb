//! The link between a `config.json` and the model that it describes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Model, Result};

/// A kind of model, as its configuration: what a `config.json` holds.
pub trait Architecture: Serialize + DeserializeOwned {
    /// The `model_type` in its `config.json`.
    const MODEL_TYPE: &'static str;

    /// The `model_type` of any multimodal model that has this one as its `text_config`. Such a model then
    /// opens as its text part.
    const MULTIMODAL_TYPE: Option<&'static str> = None;

    /// The class that transformers has for this architecture, if any, which an exported `config.json` names.
    const TRANSFORMERS_CLASS: Option<&'static str> = None;

    /// Checks the configuration and declares the model. No weights are allocated.
    fn build(&self) -> Result<Model>;

    /// The keys that an export adds to `config.json` or replaces, so that other programs build the
    /// same model. An error refuses the export.
    fn export_settings(&self) -> Result<Vec<(&'static str, serde_json::Value)>> {
        Ok(Vec::new())
    }
}
