use std::collections::BTreeMap;
use std::path::Path;

use ashloom_core::Architecture;
use ashloom_store::{Location, MANIFEST};
use serde_json::Value;

use crate::error::suggest;
use crate::hub::{HubName, Snapshot, Wanted};
use crate::source::{Build, CONFIG_FILE, build, config_of, parse_config};
use crate::{Error, ModelSource, Result, run, text};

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

    /// Finds a model by a preset's name, or by the path or URL of a `config.json`, a Hugging Face folder, a checkpoint
    /// or a run, which stands for its newest checkpoint. A preset wins over a path of the same name.
    ///
    /// Failing those, `owner/name` or `owner/name@revision` is downloaded from the Hugging Face Hub.
    pub fn resolve(&self, model: &str) -> Result<ModelSource> {
        if let Some(config) = self.presets.get(model) {
            return self.source_of(config.clone(), model);
        }
        if let Some(name) = HubName::unless_local(model) {
            let Snapshot { folder, pinned } = name.fetch(Wanted::Model)?;
            let mut source = ModelSource::of_published(folder.into(), self)?;
            source.pinned = Some(pinned);
            return Ok(source);
        }
        if let Some(checkpoint) = self.find_checkpoint(model)? {
            return self.open_checkpoint(checkpoint);
        }
        let (location, path) = (Location::parse(model)?, Path::new(model));
        if location.join(CONFIG_FILE).is_file()? {
            return ModelSource::of_published(location, self);
        }
        if path.exists() && !path.is_dir() {
            return self.source_of(parse_config(&text::read_settings(path)?, model)?, model);
        }
        Err(Error::Input(
            if path.exists() || location.is_in_object_store() {
                format!(
                    "{model} holds no model: no {CONFIG_FILE}, no {MANIFEST} and no finished checkpoint; \
                 give a Hugging Face folder, a checkpoint, or the folder of a run that has saved one"
                )
            } else if model.contains('/') {
                let on_hub = HubName::parse(model)
                    .map(|_| format!(", or for a model on the hub write {model}@main"));
                format!(
                    "the model `{model}` is neither a path that exists nor a preset; check the path{}",
                    on_hub.unwrap_or_default()
                )
            } else {
                let presets = suggest(model, self.presets.keys().map(String::as_str));
                format!("the model `{model}` is neither a path that exists nor a preset; {presets}")
            },
        ))
    }

    /// [`Registry::resolve`] for a model whose weights are not needed. Of one on the hub, only the configuration is
    /// downloaded.
    pub fn resolve_architecture(&self, model: &str) -> Result<ModelSource> {
        let Some(name) = HubName::unless_local(model).filter(|_| !self.presets.contains_key(model))
        else {
            return self.resolve(model);
        };
        self.source_of(
            parse_config(
                &text::read_settings(&name.fetch(Wanted::Config)?.folder.join(CONFIG_FILE))?,
                model,
            )?,
            model,
        )
    }

    /// The checkpoint that `model` names, itself or as a run's newest; `None` if it names anything else.
    #[doc(hidden)]
    pub fn find_checkpoint(&self, model: &str) -> Result<Option<Location>> {
        if self.presets.contains_key(model) || model.is_empty() {
            Ok(None)
        } else {
            run::checkpoint_at(&Location::parse(model)?)
        }
    }

    /// The model in a checkpoint.
    pub fn open_checkpoint(&self, checkpoint: impl Into<Location>) -> Result<ModelSource> {
        ModelSource::of_checkpoint(checkpoint.into(), self)
    }

    /// Fresh weights for a configuration that came from `origin`.
    pub(crate) fn source_of(&self, config: Value, origin: &str) -> Result<ModelSource> {
        let known = || self.types.keys().copied();
        let problem = match config.get("model_type").and_then(Value::as_str) {
            Some(name) => match self.types.get(name) {
                Some(&build) => return ModelSource::new(config, build, origin),
                None => format!(
                    "the model type `{name}` is not implemented; {}",
                    suggest(name, known())
                ),
            },
            None => format!(
                "there is no `model_type`; add one of: {}",
                known().collect::<Vec<_>>().join(", ")
            ),
        };
        Err(Error::Input(format!("{origin}: {problem}")))
    }
}
