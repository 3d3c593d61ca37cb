//! A model together with where its weights and its tokenizer come from.
//!
//! Every [`ModelSource`] starts as a `config.json` that is built into a model with fresh weights
//! (`architecture`). A Hugging Face folder or a checkpoint then adds its weights and its files
//! (`stored`), and a PEFT folder its adapters (`peft`, `base`). A run's configuration may override settings
//! or the tokenizer, and add adapters.
//!
//! The configuration is kept as it was given, with the keys that Ashloom does not read, so that an
//! export loses nothing.

pub(crate) mod architecture;
pub(crate) mod base;
pub(crate) mod base_source;
mod overrides;
mod peft;
mod stored;

use std::collections::BTreeSet;
use std::sync::Arc;

use architecture::{Build, BuiltModel, build, config_of};
use ashloom_core::{Architecture, Model};
use ashloom_parallel::{Engine, EngineBuilder, Weights};
use ashloom_store::{Budget, Dtype, Lease, Location};
use serde_json::{Map, Value};

use self::base_source::BaseSource;
use crate::config::DpoSection;
use crate::error::suggest;
use crate::hub::HubName;
use crate::lora::Adapters;
use crate::model_files::{Files, GENERATION_FILE, parse_config_in};
use crate::{Error, Result, RunConfig, Tokenizer};

/// The key of a manifest's metadata that holds the model's `config.json`.
pub(crate) const MODEL: &str = "model";

/// A model, its configuration, where its weights are, and its tokenizer if it has one.
///
/// It holds no weights, so it is cheap to make and to clone. Get one from
/// [`ModelSource::fresh`] or from [`Registry::resolve`](crate::Registry::resolve).
///
/// While a source from a run's checkpoint exists, that run's retention leaves the checkpoint alone.
#[derive(Clone)]
pub struct ModelSource {
    /// The `config.json` as it was given, with any keys that the model does not read.
    config: Value,
    /// The settings that the model does read, defaults included.
    pub(crate) settings: Map<String, Value>,
    build: Build,
    model: Arc<Model>,
    pub(crate) weights: Weights,
    tokenizer: Option<Tokenizer>,
    /// The tokenizer's files and the generation settings.
    files: Files,
    /// The longest sequence that the model is known to handle well.
    pub(crate) context_len: usize,
    /// The type of the published weights that this model descends from.
    pub(crate) published_dtype: Option<Dtype>,
    /// The commit on the Hugging Face Hub that those published weights came from.
    pub(crate) pinned: Option<HubName>,
    /// The `config.json` of a model with fresh weights, if it came from a file.
    pub(crate) config_file: Option<Location>,
    /// Keeps the checkpoint of the weights from being removed before they are read.
    pub(crate) lease: Arc<Lease>,
    /// The tokens that end a document or an answer in the data that the model was trained on.
    pub(crate) end_tokens: BTreeSet<u32>,
    pub(crate) adapters: Option<Adapters>,
    /// Whether the adapters come with the weights, and are not fresh.
    has_stored_adapters: bool,
    /// The model with the weights that a PEFT folder or a checkpoint of adapters leaves out.
    pub(crate) base: Option<BaseSource>,
    /// The settings of the preference tuning that made these weights.
    pub(crate) dpo: Option<DpoSection>,
    /// Whether this is a preset with fresh weights, whose vocabulary grows to fit a run's tokenizer.
    pub(crate) is_preset: bool,
}

impl ModelSource {
    /// A model with fresh weights.
    #[doc(alias = "from_config")]
    pub fn fresh<A: Architecture>(architecture: &A) -> Result<Self> {
        Self::new(config_of(architecture), build::<A>, A::MODEL_TYPE)
    }

    /// A model with fresh weights. `origin` is what messages call the configuration.
    pub(crate) fn new(config: Value, build: Build, origin: &str) -> Result<Self> {
        let BuiltModel {
            model, settings, ..
        } = build(&config).map_err(|problem| Error::Input(format!("{origin}: {problem}")))?;
        Ok(Self {
            config,
            settings,
            build,
            context_len: model.max_positions(),
            model: Arc::new(model),
            weights: Weights::Fresh,
            tokenizer: None,
            files: Files::new(),
            published_dtype: None,
            pinned: None,
            config_file: None,
            lease: Arc::default(),
            end_tokens: BTreeSet::new(),
            adapters: None,
            has_stored_adapters: false,
            base: None,
            dpo: None,
            is_preset: false,
        })
    }

    /// Builds the model again, from its configuration and its adapters.
    fn rebuild(&mut self) -> Result<()> {
        let BuiltModel {
            mut model,
            settings,
            ..
        } = (self.build)(&self.config)
            .map_err(|problem| Error::Input(format!("the model: {problem}")))?;
        if let Some(adapters) = &self.adapters {
            model = adapters.add_to(model)?;
        }
        self.context_len = self.context_len.min(model.max_positions());
        self.settings = settings;
        self.model = Arc::new(model);
        Ok(())
    }

    /// The model.
    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    /// The model's configuration, as its `config.json`.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// Where the model's weights come from.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The name or path of the reference that these weights were tuned against, if their run stated one with
    /// `dpo.reference`.
    #[doc(hidden)]
    pub fn stated_reference(&self) -> Option<&str> {
        self.dpo.as_ref()?.reference.as_deref()
    }

    /// The model's own tokenizer, or else the byte tokenizer if the vocabulary has 256 ids.
    pub fn tokenizer(&self) -> Option<Tokenizer> {
        match &self.tokenizer {
            Some(own) => Some(own.clone()),
            None if self.model.vocab_size() == 256 => Some(Tokenizer::bytes()),
            None => None,
        }
    }

    /// The tokenizer's files and the generation settings.
    pub(crate) fn files(&self) -> &Files {
        &self.files
    }

    /// The files and folders that the model is read from, which no output may replace.
    pub(crate) fn inputs(&self) -> Vec<Location> {
        let mut inputs = Vec::from_iter(self.config_file.clone());
        for weights in [self.weights.own()].into_iter().chain(self.weights.base()) {
            inputs.extend(weights.folder().cloned());
            if let Weights::Published(folder) | Weights::Adapter(folder) = weights {
                // A folder may be made of links to files elsewhere, as in the hub's cache.
                let names = folder.list().unwrap_or_default();
                inputs.extend(names.iter().map(|name| folder.join(name)));
            }
        }
        if let Some(tokenizer) = &self.tokenizer {
            inputs.extend(tokenizer.origin().map(Location::from));
        }
        inputs
    }

    /// Whether the weights descend from the model of this `name` on the Hugging Face Hub.
    #[doc(hidden)]
    pub fn descends_from(&self, name: &str) -> bool {
        self.pinned
            .as_ref()
            .is_some_and(|pinned| pinned.is_meant_by(name))
    }

    /// The same model with another tokenizer, whose ids must fit the model's vocabulary.
    pub fn with_tokenizer(mut self, tokenizer: Tokenizer) -> Result<Self> {
        tokenizer.check_fits(&self.model)?;
        // The ids of the special tokens in the settings mean nothing in another vocabulary.
        if let Some(own) = &self.tokenizer
            && !tokenizer.has_ids_of(own).unwrap_or(false)
        {
            self.files.clear();
            self.end_tokens.clear();
            for key in ["bos_token_id", "eos_token_id", "pad_token_id"] {
                if let Some(id) = self.config.get_mut(key) {
                    *id = Value::Null;
                }
            }
        }
        self.files.retain(|name, _| name == GENERATION_FILE);
        self.files.extend(tokenizer.files());
        self.tokenizer = Some(tokenizer);
        Ok(self)
    }

    /// The same source with the model settings, the adapters and the tokenizer that `config` asks for.
    pub fn configured(&self, config: &RunConfig) -> Result<Self> {
        let mut source = self.clone();
        for key in config.model.keys() {
            self.check_is_setting(key)?;
        }
        overrides::apply(&mut source.config, &config.model)?;

        let tokenizer = config
            .data
            .tokenizer
            .as_deref()
            .map(Tokenizer::named)
            .transpose()?;
        let follows_tokenizer = self.is_preset
            && self.settings.contains_key("vocab_size")
            && !config.model.contains_key("vocab_size");
        if let Some(tokenizer) = tokenizer.as_ref().filter(|_| follows_tokenizer) {
            let vocab_size = tokenizer.vocab_size()?.max(self.model.vocab_size());
            source.config["vocab_size"] = vocab_size.into();
        }

        if source.config != self.config || !config.model.is_empty() {
            source.rebuild()?;
        }

        config.check_lora()?;
        let adapters = Adapters::configured(source.adapters.as_ref(), &source.model, &config.lora)?;
        if adapters != source.adapters {
            source.adapters = adapters;
            source.rebuild()?;
        }

        if let Some(tokenizer) = tokenizer {
            source = source.with_tokenizer(tokenizer)?;
            // A new tokenizer clears the special tokens' ids, but not those that the user states.
            overrides::apply(&mut source.config, &config.model)?;
        }
        Ok(source)
    }

    /// Refuses a key of the configuration that nothing reads, if it is near a setting that the
    /// configuration lacks. Published files have many keys that are simply of no use here, so this
    /// holds only for a program's own models.
    pub(crate) fn check_spelling(&self, origin: &str) -> Result<()> {
        let Some(stated) = self
            .config
            .as_object()
            .filter(|_| self.model.has_own_code())
        else {
            return Ok(());
        };
        let unstated = self
            .settings
            .keys()
            .map(String::as_str)
            .filter(|&key| !stated.contains_key(key));
        for key in stated
            .keys()
            .filter(|&key| !self.settings.contains_key(key))
        {
            if let Some(setting) = crate::error::nearest(key, unstated.clone()) {
                return Err(Error::Input(format!(
                    "{origin}: `{key}` is not a setting of this model; did you mean `{setting}`? If not, state that too"
                )));
            }
        }
        Ok(())
    }

    /// Refuses an override of a key that nothing reads, which is most likely a typo.
    fn check_is_setting(&self, key: &str) -> Result<()> {
        let mut known: Vec<&str> = self.settings.keys().map(String::as_str).collect();
        known.extend(["bos_token_id", "eos_token_id"]);
        if known.contains(&key) {
            return Ok(());
        }
        Err(Error::Input(format!(
            "`model.{key}` is not a setting of this model; {}",
            suggest(key, known)
        )))
    }

    /// The settings of another `config.json`, or `None` if that is no valid model of this type.
    pub(crate) fn settings_of(&self, config: &Value) -> Option<Map<String, Value>> {
        if config.get("model_type") != self.config.get("model_type") {
            return None;
        }
        let built = (self.build)(config).ok()?;
        Some(built.settings)
    }

    /// The tokens that end a generated text: the `eos_token_id` of the configuration and of the
    /// generation settings. Ids outside the vocabulary are left out.
    pub(crate) fn stop_tokens(&self) -> Result<Vec<u32>> {
        let generation_config = parse_config_in(&self.files, GENERATION_FILE)?;

        let mut tokens = Vec::new();
        for config in [&self.config, &generation_config] {
            for id in ids_in(&config["eos_token_id"]) {
                if (id as usize) < self.model.vocab_size() && !tokens.contains(&id) {
                    tokens.push(id);
                }
            }
        }
        Ok(tokens)
    }

    /// The configuration with the changes that transformers needs to build the same model.
    pub(crate) fn config_for_transformers(&self) -> Result<Value> {
        let built = (self.build)(&self.config).map_err(Error::Input)?;
        let mut config = self.config.clone();
        for (key, value) in built.export_settings? {
            config[key] = value;
        }
        Ok(config)
    }

    /// Loads the model on one rank on the CPU, to look at its logits and hidden states. For any other
    /// layout or device, build an [`Engine`] with [`ModelSource::weights`].
    ///
    /// # Errors
    /// If the weights cannot be read or do not belong to the model, or if the base of its adapters
    /// has changed.
    ///
    /// # Example
    /// ```no_run
    /// # use ashloom_core::Batch;
    /// # use ashloom_train::Registry;
    /// # fn example(registry: &Registry) -> ashloom_train::Result<()> {
    /// let engine = registry.resolve("runs/first")?.load()?;
    /// let batch = Batch::of_tokens(&[5, 6, 7])?;
    /// let logits = engine.logits(&batch)?;
    /// # Ok(()) }
    /// ```
    pub fn load(&self) -> Result<Engine> {
        self.check_base(Budget::default(), None)?;
        let builder = self.engine(&RunConfig::default());
        let mut engines = ashloom_parallel::launch_threads(1, None, |world| builder.build(world))?;
        Ok(engines.swap_remove(0))
    }

    /// An engine that loads this model as `config` says, with every parameter frozen.
    pub(crate) fn engine(&self, config: &RunConfig) -> EngineBuilder {
        let mut engine = Engine::builder(self.model.clone(), config.parallel.clone())
            .device(config.run.device)
            .precision(config.run.precision)
            .seed(config.run.seed)
            .weights(self.weights.clone(), config.load_rules());
        for &fast_path in &config.run.disabled_fast_paths {
            engine = engine.disable(fast_path);
        }
        if config.run.exact {
            engine = engine.exact();
        }
        if config.run.share_devices {
            engine = engine.share_devices();
        }
        engine
    }
}

/// The token ids in a setting that holds one, a list or null.
pub(crate) fn ids_in(setting: &Value) -> Vec<u32> {
    let ids = match setting {
        Value::Array(list) => list.as_slice(),
        single => std::slice::from_ref(single),
    };
    ids.iter()
        .filter_map(|id| id.as_u64()?.try_into().ok())
        .collect()
}
