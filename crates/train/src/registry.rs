//! From the name that a user gives a model to a [`ModelSource`].
//!
//! The trainer knows no model types of its own. A [`Registry`] maps each `model_type` of a
//! `config.json` to the code that builds it, as `AutoModel` does in transformers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ashloom_core::Architecture;
use ashloom_store::published_names::ADAPTER_CONFIG_FILE;
use ashloom_store::{Budget, Checkpoint, Lease, Location, MANIFEST};
use serde_json::Value;

use crate::error::suggest;
use crate::hub::{self, HubName, Wanted};
use crate::lora::PeftConfig;
use crate::model_files::{CONFIG_FILE, parse_config};
use crate::source::MODEL;
use crate::source::architecture::{Build, TextPart, build, config_of, text_part};
use crate::{Error, ModelSource, Result, run, text};

/// How often a live run's newest checkpoint may vanish before a reader gives up.
const MAX_READ_ATTEMPTS: usize = 20;

/// The model types and presets that can be asked for by name.
#[doc(alias = "AutoModel")]
#[derive(Clone, Default)]
#[must_use]
pub struct Registry {
    /// The function that builds each `model_type`.
    types: BTreeMap<&'static str, Build>,
    /// The function that finds the text model in each multimodal `model_type`.
    multimodal_types: BTreeMap<&'static str, TextPart>,
    /// The `config.json` of each preset.
    presets: BTreeMap<String, Value>,
    /// Where the base of any adapters is, in place of where they say.
    base: Option<String>,
}

impl Registry {
    /// A registry with no types.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a model type.
    #[doc(alias = "register")]
    pub fn with<A: Architecture>(mut self) -> Self {
        self.types.insert(A::MODEL_TYPE, build::<A>);
        if let Some(model_type) = A::MULTIMODAL_TYPE {
            self.multimodal_types.insert(model_type, text_part::<A>);
        }
        self
    }

    /// Adds a named configuration, and its type.
    pub fn with_preset<A: Architecture>(mut self, name: &str, preset: &A) -> Self {
        self.presets.insert(name.to_owned(), config_of(preset));
        self.with::<A>()
    }

    /// Takes the base of a PEFT folder, or of a checkpoint of adapters, from `base`: a path, a URL or a name on
    /// the hub. By default it is where the adapters say.
    ///
    /// # Example
    /// ```no_run
    /// # use ashloom_train::Registry;
    /// # fn example(registry: Registry) -> ashloom_train::Result<()> {
    /// let source = registry.with_base("models/base").resolve("adapters/tuned")?;
    /// # Ok(()) }
    /// ```
    pub fn with_base(self, base: impl Into<String>) -> Self {
        Self {
            base: Some(base.into()),
            ..self
        }
    }

    /// Finds a model. `model` is the first of these that applies:
    ///
    /// 1. the name of a preset;
    /// 2. the path or URL of a checkpoint, or of a run, which stands for its newest checkpoint, or with
    ///    `@STEP` or `@best` after it for that one;
    /// 3. the path or URL of a PEFT folder, on top of the base that it names, or of a Hugging Face folder;
    /// 4. the path of a `config.json`, which gives fresh weights;
    /// 5. `owner/name` or `owner/name@revision`, which is downloaded from the Hugging Face Hub.
    #[doc(alias = "from_pretrained")]
    pub fn resolve(&self, model: &str) -> Result<ModelSource> {
        if self.presets.contains_key(model) {
            return self.resolve_without_peft(model);
        }

        if let Some(name) = HubName::unless_local(model) {
            // An adapter's repository has no `config.json`.
            return match self.resolve_without_peft(model) {
                Err(Error::Input(problem)) => match hub::fetch(&name, Wanted::Adapter) {
                    Ok(snapshot) => self.open_adapter(snapshot.folder.into()),
                    Err(_) => Err(Error::Input(problem)),
                },
                resolved => resolved,
            };
        }

        let location = Location::parse(model)?;
        if !model.is_empty()
            && location.join(ADAPTER_CONFIG_FILE).is_file()?
            && self.find_checkpoint(model)?.is_none()
        {
            return self.open_adapter(location);
        }
        self.resolve_without_peft(model)
    }

    /// The adapters of a PEFT folder, on their base.
    fn open_adapter(&self, folder: Location) -> Result<ModelSource> {
        let config = PeftConfig::read(&folder)?;
        let Some(name) = self.base.clone().or(config.base()) else {
            return Err(Error::Input(format!(
                "{folder} holds adapters, and names no base; name it with --base"
            )));
        };
        match self.resolve_without_peft(&name) {
            Ok(base) => base.adapted_by(folder, &config),
            Err(Error::Input(problem)) => Err(Error::Input(format!(
                "{folder} holds adapters, and their base {name} cannot be opened ({problem}); say where the base is \
                 now with --base"
            ))),
            Err(error) => Err(error),
        }
    }

    fn resolve_without_peft(&self, model: &str) -> Result<ModelSource> {
        if let Some(config) = self.presets.get(model) {
            let mut source = self.open_config(config.clone(), model)?;
            source.is_preset = true;
            return Ok(source);
        }

        // A path that exists is never taken for a name on the Hub.
        if let Some(name) = HubName::unless_local(model) {
            let snapshot = hub::fetch(&name, Wanted::Model)?;
            let mut source = self.open_published(snapshot.folder.into())?;
            source.pinned = Some(snapshot.pinned);
            return Ok(source);
        }

        let in_checkpoint = self.rereading(model, || match self.find_checkpoint(model)? {
            Some(checkpoint) => self.open_checkpoint(checkpoint).map(Some),
            None => Ok(None),
        });
        if let Some(source) = in_checkpoint? {
            return Ok(source);
        }

        let location = Location::parse(model)?;
        if location.join(CONFIG_FILE).is_file()? {
            return self.open_published(location);
        }

        let path = Path::new(model);
        if path.exists() && !path.is_dir() {
            return self.open_config_file(path, model);
        }
        Err(self.not_found(model, &location))
    }

    /// [`Registry::resolve`] for a model whose weights are not needed. Of a model on the Hub, only
    /// the configuration is downloaded, unless it is an adapter, whose weights tell its layers.
    pub fn resolve_architecture(&self, model: &str) -> Result<ModelSource> {
        match self.fetch_without_weights(model, Wanted::Config)? {
            Some(folder) => self.open_config_file(&folder.join(CONFIG_FILE), model),
            None => self.resolve(model),
        }
    }

    /// [`Registry::resolve_architecture`], with the model's tokenizer.
    #[doc(hidden)]
    pub fn resolve_for_data(&self, model: &str) -> Result<ModelSource> {
        match self.fetch_without_weights(model, Wanted::AllButWeights)? {
            Some(folder) => {
                let source = self.open_config_file(&folder.join(CONFIG_FILE), model)?;
                source.with_files_of(&folder.into())
            }
            None => self.resolve(model),
        }
    }

    /// The folder with the `wanted` files, if `model` names a repository on the Hub that has a `config.json`.
    fn fetch_without_weights(&self, model: &str, wanted: Wanted) -> Result<Option<PathBuf>> {
        let name = HubName::unless_local(model).filter(|_| !self.presets.contains_key(model));
        let Some(name) = name else {
            return Ok(None);
        };
        match hub::fetch(&name, wanted) {
            Ok(snapshot) => Ok(Some(snapshot.folder)),
            // An adapter's repository has no `config.json`.
            Err(Error::Input(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The checkpoint that `model` names, itself or as a run's newest; `None` if `model` names
    /// anything else.
    #[doc(hidden)]
    pub fn find_checkpoint(&self, model: &str) -> Result<Option<Location>> {
        if self.presets.contains_key(model) || model.is_empty() {
            return Ok(None);
        }
        run::checkpoint_at(&Location::parse(model)?)
    }

    /// Calls `read`, and again whenever it fails because `model` is a live run that has replaced its
    /// newest checkpoint meanwhile. Where storage has locks, that can happen only before the
    /// checkpoint is opened.
    #[doc(hidden)]
    pub fn rereading<T>(&self, model: &str, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        let mut newest = self.find_checkpoint(model)?;
        for _ in 0..MAX_READ_ATTEMPTS {
            let error = match read() {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            let Some(tried) = newest else {
                return Err(error);
            };
            newest = self.find_checkpoint(model)?;
            if tried.join(MANIFEST).is_file()? || newest.as_ref() == Some(&tried) {
                return Err(error);
            }
        }
        Err(Error::Input(format!(
            "the run in {model} removes its checkpoints faster than one can be read; give it a \
             larger checkpoint.keep, or name a checkpoint that checkpoint.keep_every keeps"
        )))
    }

    /// The model in a checkpoint.
    pub fn open_checkpoint(&self, checkpoint: impl Into<Location>) -> Result<ModelSource> {
        let folder: Location = checkpoint.into();
        let lease = Lease::for_reading(&folder);
        let checkpoint = Checkpoint::open(folder.clone(), Budget::default())?;
        let Some(config) = checkpoint.manifest().metadata.get(MODEL) else {
            return Err(Error::Input(format!(
                "{folder} was saved without its model's configuration; load it from your own \
                 program"
            )));
        };
        let mut source = self.open_config(config.clone(), &folder.to_string())?;
        source.lease = Arc::new(lease);
        source
            .saved_in(&checkpoint)?
            .with_base_at(self.base.as_deref())
    }

    /// The model in a Hugging Face folder.
    fn open_published(&self, folder: Location) -> Result<ModelSource> {
        let config_file = folder.join(CONFIG_FILE);
        let origin = config_file.to_string();
        let json = text::decode(config_file.read(text::LARGEST_SETTINGS)?, &origin)?;

        let source = self.open_config(parse_config(&json, &origin)?, &origin)?;
        source.published_in(folder)
    }

    fn open_config_file(&self, path: &Path, origin: &str) -> Result<ModelSource> {
        let json = text::read_settings(path)?;
        let mut source = self.open_config(parse_config(&json, origin)?, origin)?;
        source.check_spelling(origin)?;
        source.config_file = Some(path.into());
        Ok(source)
    }

    /// A model with fresh weights. `origin` is what messages call the configuration.
    fn open_config(&self, config: Value, origin: &str) -> Result<ModelSource> {
        let known_types: Vec<&str> = self.types.keys().copied().collect();
        let Some(model_type) = config.get("model_type").and_then(Value::as_str) else {
            return Err(Error::Input(format!(
                "{origin}: there is no `model_type`; add one of: {}",
                known_types.join(", ")
            )));
        };
        let Some(&build) = self.types.get(model_type) else {
            if let Some(text_part) = self.multimodal_types.get(model_type) {
                let text_config = text_part(&config)
                    .map_err(|problem| Error::Input(format!("{origin}: {problem}")))?;
                return self.open_config(text_config, origin);
            }
            return Err(Error::Input(format!(
                "{origin}: the model type `{model_type}` is not implemented; {}",
                suggest(model_type, known_types)
            )));
        };
        ModelSource::new(config, build, origin)
    }

    /// The error for a `model` that names nothing, with advice for what it most likely meant.
    fn not_found(&self, model: &str, location: &Location) -> Error {
        if Path::new(model).exists() || location.is_in_object_store() {
            return Error::Input(format!(
                "{model} holds no model: no {CONFIG_FILE}, no {MANIFEST} and no finished \
                 checkpoint; give a Hugging Face folder, a checkpoint, or the folder of a run that \
                 has saved one"
            ));
        }

        let remedy = if !model.contains('/') {
            suggest(model, self.presets.keys().map(String::as_str))
        } else if HubName::parse(model).is_some() {
            format!("check the path, or for a model on the hub write {model}@main")
        } else {
            "check the path".to_owned()
        };
        Error::Input(format!(
            "the model `{model}` is neither a path that exists nor a preset; {remedy}"
        ))
    }
}
