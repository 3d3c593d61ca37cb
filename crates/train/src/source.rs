//! A model together with where its weights and its tokenizer come from.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::{Architecture, Model};
use ashloom_parallel::{Engine, EngineBuilder, Weights};
use ashloom_store::{Budget, Checkpoint, Dtype, Location, Published};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::suggest;
use crate::hub::HubName;
use crate::tokenizer::{Files, read_files};
use crate::{Error, Registry, Result, RunConfig, Tokenizer, text};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
/// Keys of a manifest's metadata.
pub(crate) const MODEL: &str = "model";
const ABOUT: &str = "about_model";

/// What a checkpoint records of its model besides the configuration.
#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    context_len: Option<usize>,
    published_dtype: Option<Dtype>,
    byte_tokenizer: bool,
    hub: Option<String>,
}

/// Builds one type of model from its JSON; also returns every setting that the type reads, defaults included.
pub(crate) type Build = fn(&Value) -> Result<(Model, Map<String, Value>), String>;

pub(crate) fn build<A: Architecture>(
    config: &Value,
) -> Result<(Model, Map<String, Value>), String> {
    let architecture: A = serde_path_to_error::deserialize(config)
        .map_err(|error| format!("`{}` is wrong: {}", error.path(), error.inner()))?;
    let Ok(Value::Object(settings)) = serde_json::to_value(&architecture) else {
        return Err("a configuration must be a struct".into());
    };
    Ok((
        architecture.build().map_err(|error| error.to_string())?,
        settings,
    ))
}

/// The `config.json` of a model that did not come from one.
pub(crate) fn config_of<A: Architecture>(architecture: &A) -> Value {
    // Stated, or transformers would assume those of the original model's vocabulary.
    let mut config = json!({"bos_token_id": null, "eos_token_id": null});
    if let Ok(Value::Object(settings)) = serde_json::to_value(architecture) {
        // For some keys transformers takes a missing value, but not a null.
        let defaults = A::deserialize(json!({}))
            .ok()
            .and_then(|defaults| serde_json::to_value(defaults).ok());
        let is_unset = |key: &str| {
            defaults
                .as_ref()
                .is_some_and(|defaults| defaults[key].is_null())
        };
        let stated = settings
            .into_iter()
            .filter(|(key, value)| !(value.is_null() && is_unset(key)));
        stated.for_each(|(key, value)| config[key] = value);
    }
    config["model_type"] = A::MODEL_TYPE.into();
    if let Some(class) = A::TRANSFORMERS_CLASS {
        config["architectures"] = json!([class]);
    }
    config
}

pub(crate) fn parse_config(text: &str, origin: &str) -> Result<Value> {
    match serde_json::from_str(text) {
        Ok(config @ Value::Object(_)) => Ok(config),
        Ok(_) => Err(Error::Input(format!(
            "{origin} must hold a JSON object, as a Hugging Face {CONFIG_FILE} does"
        ))),
        Err(error) => Err(Error::Input(format!(
            "{origin} is not valid JSON ({error}); correct it there"
        ))),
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
    /// The tokenizer's files and the generation settings.
    files: Files,
    /// The longest sequence that it is known to handle well.
    pub(crate) context_len: usize,
    /// How the weights that it descends from were published.
    pub(crate) published_dtype: Option<Dtype>,
    /// The commit on the hub that they came from.
    pub(crate) pinned: Option<HubName>,
}

impl ModelSource {
    /// A model with fresh weights.
    pub fn fresh<A: Architecture>(architecture: &A) -> Result<Self> {
        Self::new(config_of(architecture), build::<A>, A::MODEL_TYPE)
    }

    pub(crate) fn new(config: Value, build: Build, origin: &str) -> Result<Self> {
        let (model, settings) =
            build(&config).map_err(|problem| Error::Input(format!("{origin}: {problem}")))?;
        let (context_len, model, weights) = (model.max_positions(), model.into(), Weights::Fresh);
        Ok(Self {
            config,
            settings,
            build,
            model,
            weights,
            tokenizer: None,
            files: Files::new(),
            context_len,
            published_dtype: None,
            pinned: None,
        })
    }

    pub(crate) fn of_published(folder: Location, registry: &Registry) -> Result<Self> {
        let (file, origin) = (
            folder.join(CONFIG_FILE),
            &folder.join(CONFIG_FILE).to_string(),
        );
        let source = registry.source_of(
            parse_config(
                &text::decode(file.read(text::LARGEST_SETTINGS)?, origin)?,
                origin,
            )?,
            origin,
        )?;
        let files = read_files(
            &folder,
            Tokenizer::FILE_NAMES.into_iter().chain([GENERATION_FILE]),
        )?;
        let published = Published::open(folder.clone(), Budget::default())?;
        let readable = published.tensors().filter_map(|(name, shape)| {
            Some((
                shape.iter().product::<usize>(),
                name,
                published.dtype(name).ok()?,
            ))
        });
        let weights = readable.filter(|(_, name, _)| {
            !source
                .model
                .published_forms()
                .buffers
                .iter()
                .any(|buffer| buffer.matches(name))
        });
        let published_dtype = weights
            .max_by_key(|(count, ..)| *count)
            .map(|(.., dtype)| dtype);
        Ok(Self {
            tokenizer: Tokenizer::among(&files, &folder),
            files,
            published_dtype,
            weights: Weights::Published(folder),
            ..source
        })
    }

    pub(crate) fn of_checkpoint(folder: Location, registry: &Registry) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder.clone(), Budget::default())?;
        let config = checkpoint.manifest().metadata.get(MODEL).cloned().ok_or_else(|| {
            Error::Input(format!("{folder} was saved without its model's configuration; load it from your own program"))
        })?;
        registry
            .source_of(config, &folder.to_string())?
            .saved_in(&checkpoint)
    }

    /// This model with the weights, the tokenizer and all else that `checkpoint` has of it.
    pub(crate) fn saved_in(self, checkpoint: &Checkpoint) -> Result<Self> {
        let (manifest, folder, mut files) =
            (checkpoint.manifest(), checkpoint.folder(), Files::new());
        for name in manifest
            .attachment_names()
            .filter(|name| Self::is_companion(name))
        {
            files.extend(
                checkpoint
                    .attachment(name)?
                    .map(|bytes| (name.to_owned(), bytes.into())),
            );
        }
        let about = manifest
            .metadata
            .get(ABOUT)
            .and_then(|about| About::deserialize(about).ok())
            .unwrap_or_default();
        Ok(Self {
            tokenizer: if about.byte_tokenizer {
                Some(Tokenizer::bytes())
            } else {
                Tokenizer::among(&files, folder)
            },
            context_len: about
                .context_len
                .unwrap_or(self.context_len)
                .clamp(1, self.model.max_positions()),
            published_dtype: about.published_dtype,
            pinned: about.hub.as_deref().and_then(HubName::parse),
            weights: Weights::Checkpoint(folder.clone()),
            files,
            ..self
        })
    }

    /// What a checkpoint's manifest records of this model.
    pub(crate) fn metadata(&self, context_len: usize) -> BTreeMap<String, Value> {
        let byte_tokenizer = self
            .tokenizer()
            .is_some_and(|tokenizer| tokenizer.is_bytes());
        let about = json!({
            "context_len": context_len, "published_dtype": self.published_dtype,
            "byte_tokenizer": byte_tokenizer, "hub": self.pinned.as_ref().map(HubName::to_string),
        });
        [
            (MODEL.to_owned(), self.config.clone()),
            (ABOUT.to_owned(), about),
        ]
        .into()
    }

    pub(crate) fn is_companion(name: &str) -> bool {
        name == GENERATION_FILE || Tokenizer::FILE_NAMES.contains(&name)
    }

    pub(crate) fn files(&self) -> &Files {
        &self.files
    }

    /// Whether its weights descend from the model of this `name` on the hub.
    #[doc(hidden)]
    pub fn descends_from(&self, name: &str) -> bool {
        self.pinned
            .as_ref()
            .is_some_and(|pinned| pinned.is_meant_by(name))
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
        self.tokenizer
            .clone()
            .or_else(|| (self.model.vocab_size() == 256).then(Tokenizer::bytes))
    }

    /// The same model with another tokenizer.
    pub fn with_tokenizer(mut self, tokenizer: Tokenizer) -> Result<Self> {
        tokenizer.check_fits(&self.model)?;
        self.files.retain(|name, _| name == GENERATION_FILE);
        self.files.extend(tokenizer.files());
        Ok(Self {
            tokenizer: Some(tokenizer),
            ..self
        })
    }

    /// The same source with the model settings and the tokenizer that `config` asks for.
    pub fn configured(&self, config: &RunConfig) -> Result<Self> {
        let mut source = self.clone();
        let known = || {
            self.settings
                .keys()
                .map(String::as_str)
                .chain(["bos_token_id", "eos_token_id"])
        };
        for (key, value) in &config.model {
            if known().all(|known| known != key) {
                return Err(Error::Input(format!(
                    "`model.{key}` is not a setting of this model; {}",
                    suggest(key, known())
                )));
            }
            source.config[key] = value.clone();
        }
        if !config.model.is_empty() {
            let Self {
                settings, model, ..
            } = Self::new(source.config.clone(), self.build, "the model")?;
            source = Self {
                context_len: source.context_len.min(model.max_positions()),
                settings,
                model,
                ..source
            };
        }
        match &config.data.tokenizer {
            Some(name) => source.with_tokenizer(Tokenizer::named(name)?),
            None => Ok(source),
        }
    }

    /// The settings of another configuration of the same type, or `None` if it is not one.
    pub(crate) fn settings_of(&self, config: &Value) -> Option<Map<String, Value>> {
        let is_same_type = config.get("model_type") == self.config.get("model_type");
        (self.build)(config)
            .ok()
            .filter(|_| is_same_type)
            .map(|(_, settings)| settings)
    }

    /// The tokens that end a generated text: each `eos_token_id`, which is one id or a list.
    pub(crate) fn stop_tokens(&self) -> Result<Vec<u32>> {
        let parse = |bytes: &Arc<[u8]>| {
            parse_config(
                &text::decode(bytes.to_vec(), GENERATION_FILE)?,
                GENERATION_FILE,
            )
        };
        let generation = self.files.get(GENERATION_FILE).map(parse).transpose()?;
        let lists = [&self.config]
            .into_iter()
            .chain(&generation)
            .map(|config| &config["eos_token_id"]);
        let ids = lists
            .flat_map(|ids| {
                ids.as_array()
                    .map_or(std::slice::from_ref(ids), Vec::as_slice)
            })
            .filter_map(Value::as_u64);
        Ok(ids
            .filter(|&id| id < self.model.vocab_size() as u64)
            .map(|id| id as u32)
            .collect())
    }

    /// An engine that loads this model as `config` says, with every parameter frozen.
    pub(crate) fn engine(&self, config: &RunConfig) -> EngineBuilder {
        let mut engine =
            Engine::builder(self.model.clone(), config.parallel.clone()).device(config.run.device);
        for &path in &config.run.disabled_fast_paths {
            engine = engine.disable(path);
        }
        if config.run.share_devices {
            engine.share_devices()
        } else {
            engine
        }
        .precision(config.run.precision)
        .seed(config.run.seed)
        .weights(self.weights.clone(), config.load_rules())
    }
}
