//! A model together with where its weights and its tokenizer come from.

use std::path::Path;
use std::sync::Arc;

use ashloom_core::{Architecture, Model};
use ashloom_parallel::{Engine, EngineBuilder, LoadRules, Weights};
use ashloom_store::{Budget, Checkpoint};
use serde_json::{Map, Value};

use crate::error::suggest;
use crate::run::{self, RunState};
use crate::{Error, Registry, Result, RunConfig, Tokenizer, text};

pub(crate) const CONFIG_FILE: &str = "config.json";

/// Builds one type of model from its JSON; also returns every setting that the type reads, defaults included.
pub(crate) type Build = fn(&Value) -> Result<(Model, Map<String, Value>), String>;

pub(crate) fn build<A: Architecture>(config: &Value) -> Result<(Model, Map<String, Value>), String> {
    let architecture: A = serde_path_to_error::deserialize(config)
        .map_err(|error| format!("`{}` is wrong: {}", error.path(), error.inner()))?;
    let Value::Object(settings) = config_of(&architecture) else {
        return Err("a configuration must be a struct".into());
    };
    Ok((architecture.build().map_err(|error| error.to_string())?, settings))
}

pub(crate) fn config_of<A: Architecture>(architecture: &A) -> Value {
    let mut config = serde_json::to_value(architecture).unwrap_or_default();
    if let Value::Object(keys) = &mut config {
        keys.insert("model_type".into(), A::MODEL_TYPE.into());
    }
    config
}

pub(crate) fn read_config(path: &Path) -> Result<Value> {
    match serde_json::from_str(&text::read_settings(path)?) {
        Ok(config @ Value::Object(_)) => Ok(config),
        Ok(_) => Err(Error::Input(format!(
            "{} must hold a JSON object, as a Hugging Face {CONFIG_FILE} does",
            path.display()
        ))),
        Err(error) => Err(Error::Input(format!("{} is not valid JSON ({error}); correct it there", path.display()))),
    }
}

/// A model, its configuration, where its weights are, and its tokenizer if it has one. It holds no weights.
#[derive(Clone)]
pub struct ModelSource {
    /// As it was given, with any keys that the model does not read.
    config: Value,
    /// What the model does read.
    pub(crate) settings: Map<String, Value>,
    build: Build,
    model: Arc<Model>,
    weights: Weights,
    tokenizer: Option<Tokenizer>,
    /// The longest sequence that it is known to handle well.
    pub(crate) context_len: usize,
    /// The tokens that end a generated text.
    pub(crate) stop_tokens: Vec<u32>,
}

impl ModelSource {
    /// A model with fresh weights.
    pub fn fresh<A: Architecture>(architecture: &A) -> Result<Self> {
        Self::new(config_of(architecture), build::<A>, A::MODEL_TYPE)
    }

    pub(crate) fn new(config: Value, build: Build, origin: &str) -> Result<Self> {
        let (model, settings) = build(&config).map_err(|problem| Error::Input(format!("{origin}: {problem}")))?;
        let (context_len, stop_tokens) = (model.max_positions(), stop_tokens(&config));
        Ok(Self {
            config,
            settings,
            build,
            model: model.into(),
            weights: Weights::Fresh,
            tokenizer: None,
            context_len,
            stop_tokens,
        })
    }

    pub(crate) fn of_published(folder: &Path, registry: &Registry) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let mut source = registry.source_of(read_config(&path)?, &path.display().to_string())?;
        let [tokenizer, generation] = [Tokenizer::FILE_NAME, "generation_config.json"]
            .map(|name| Some(folder.join(name)).filter(|path| path.exists()));
        source.tokenizer = tokenizer.map(Tokenizer::from_file).transpose()?;
        source.stop_tokens.extend(generation.map(|path| read_config(&path)).transpose()?.iter().flat_map(stop_tokens));
        Ok(Self { weights: Weights::Published(folder.to_owned()), ..source })
    }

    pub(crate) fn of_checkpoint(folder: &Path, registry: &Registry) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder, Budget::default())?;
        let config = checkpoint.manifest().metadata.get(run::MODEL).cloned().ok_or_else(|| {
            Error::Input(format!(
                "{} was saved without its model's configuration; load it from your own program",
                folder.display()
            ))
        })?;
        let mut source = registry.source_of(config, &folder.display().to_string())?;
        source.tokenizer = run::saved_tokenizer(&checkpoint)?;
        if let Some(state) = RunState::of(&checkpoint)? {
            (source.context_len, source.stop_tokens) = (state.context_len, state.stop_tokens);
        }
        Ok(Self { weights: Weights::Checkpoint(folder.to_owned()), ..source })
    }

    /// The model.
    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    /// Its configuration, as its `config.json`.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// Where its weights come from.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Its own tokenizer, or else bytes if its vocabulary has 256 ids.
    pub fn tokenizer(&self) -> Option<Tokenizer> {
        self.tokenizer.clone().or_else(|| (self.model.vocab_size() == 256).then(Tokenizer::bytes))
    }

    /// The same model with another tokenizer.
    pub fn with_tokenizer(self, tokenizer: Tokenizer) -> Result<Self> {
        tokenizer.check_fits(&self.model)?;
        Ok(Self { tokenizer: Some(tokenizer), ..self })
    }

    /// The same source with the model settings and the tokenizer that `config` asks for.
    pub fn configured(&self, config: &RunConfig) -> Result<Self> {
        let mut source = self.clone();
        for (key, value) in &config.model {
            if key == "model_type" || !self.settings.contains_key(key) {
                let known = suggest(key, self.settings.keys().map(String::as_str).filter(|&key| key != "model_type"));
                return Err(Error::Input(format!("`model.{key}` is not a setting of this model; {known}")));
            }
            source.config[key] = value.clone();
        }
        if !config.model.is_empty() {
            let Self { settings, model, .. } = Self::new(source.config.clone(), self.build, "the model")?;
            source = Self { context_len: source.context_len.min(model.max_positions()), settings, model, ..source };
        }
        match &config.data.tokenizer {
            Some(name) => source.with_tokenizer(Tokenizer::named(name)?),
            None => Ok(source),
        }
    }

    /// The settings of another configuration of the same type, or `None` if it is not one.
    pub(crate) fn settings_of(&self, config: &Value) -> Option<Map<String, Value>> {
        let is_same_type = config.get("model_type") == self.config.get("model_type");
        (self.build)(config).ok().filter(|_| is_same_type).map(|(_, settings)| settings)
    }

    /// An engine that loads this model as `config` says, with every parameter frozen.
    pub(crate) fn engine(&self, config: &RunConfig) -> EngineBuilder {
        let mut rules = LoadRules::default();
        (rules.initialize, rules.ignore, rules.budget) =
            (config.load.initialize.clone(), config.load.ignore.clone(), config.checkpoint.memory_budget);
        Engine::builder(self.model.clone(), config.parallel.clone())
            .seed(config.run.seed)
            .weights(self.weights.clone(), rules)
    }
}

/// `eos_token_id` is one id or a list.
fn stop_tokens(config: &Value) -> Vec<u32> {
    let ids = &config["eos_token_id"];
    let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
