use std::collections::BTreeMap;
use std::path::Path;

use ashloom_core::Architecture;
use ashloom_store::MANIFEST;
use serde_json::Value;

use crate::error::suggest;
use crate::source::{Build, CONFIG_FILE, build, config_of, read_config};
use crate::{Error, ModelSource, Result, run};

/// The model types and presets that can be asked for by name.
#[derive(Clone, Default)]
#[must_use]
pub struct Registry {
    types: BTreeMap<&'static str, Build>,
    presets: BTreeMap<String, Value>,
}

impl Registry {
    /// A registry with no types.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a model type.
    pub fn with<A: Architecture>(mut self) -> Self {
        self.types.insert(A::MODEL_TYPE, build::<A>);
        self
    }

    /// Adds a named configuration, and its type.
    pub fn with_preset<A: Architecture>(mut self, name: &str, preset: &A) -> Self {
        self.presets.insert(name.to_owned(), config_of(preset));
        self.with::<A>()
    }

    /// Finds a model by a preset's name, or by the path of a `config.json`, a Hugging Face folder, a checkpoint or a
    /// run folder, which stands for its newest checkpoint. A preset wins over a path of the same name.
    pub fn resolve(&self, model: &str) -> Result<ModelSource> {
        let path = Path::new(model);
        if let Some(config) = self.presets.get(model) {
            return self.source_of(config.clone(), model);
        }
        if !path.exists() {
            let presets = suggest(model, self.presets.keys().map(String::as_str));
            return Err(Error::Input(format!(
                "the model `{model}` is neither a path that exists nor a preset; {presets}"
            )));
        }
        if !path.is_dir() {
            return self.source_of(read_config(path)?, model);
        }
        match self.resolve_checkpoint(path)? {
            Some(source) => Ok(source),
            None if path.join(CONFIG_FILE).exists() => ModelSource::of_published(path, self),
            None => Err(Error::Input(format!(
                "{model} holds no model: no {CONFIG_FILE}, no {MANIFEST} and no finished checkpoint; \
                 give a Hugging Face folder, a checkpoint, or the folder of a run that has saved one"
            ))),
        }
    }

    /// The model of the checkpoint at `path`, or of the newest one in that run folder; `None` if it is neither.
    pub fn resolve_checkpoint(&self, path: &Path) -> Result<Option<ModelSource>> {
        let is_checkpoint = path.join(MANIFEST).exists() || (run::step_of(path).is_some() && path.is_dir());
        let checkpoint = if is_checkpoint {
            Some(path.to_owned())
        } else {
            run::checkpoints_in(path)?.pop().map(|(_, newest)| newest)
        };
        checkpoint.map(|checkpoint| ModelSource::of_checkpoint(&checkpoint, self)).transpose()
    }

    /// Fresh weights for a configuration that came from `origin`.
    pub(crate) fn source_of(&self, config: Value, origin: &str) -> Result<ModelSource> {
        let known = || self.types.keys().copied();
        let problem = match config.get("model_type").and_then(Value::as_str) {
            Some(name) => match self.types.get(name) {
                Some(&build) => return ModelSource::new(config, build, origin),
                None => format!("the model type `{name}` is not implemented; {}", suggest(name, known())),
            },
            None => format!("there is no `model_type`; add one of: {}", known().collect::<Vec<_>>().join(", ")),
        };
        Err(Error::Input(format!("{origin}: {problem}")))
    }
}
