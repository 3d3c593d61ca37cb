//! PEFT's `adapter_config.json`, read and written.
//!
//! The tensors in a PEFT folder say which layers have adapters, and the configuration says with what rank and scale.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ashloom_core::adapter::{A_SUFFIX, B_SUFFIX};
use ashloom_core::{Model, Param};
use ashloom_parallel::unwrapped;
use ashloom_store::published_names::ADAPTER_CONFIG_FILE;
use ashloom_store::{Location, Published};
use regex::{Regex, RegexBuilder};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::adapters::{ALL_LINEAR, Adapters, Factors, adaptable_layers, modules_of, names_module};
use crate::config::MOST_LORA_RANK;
use crate::model_files::parse_config;
use crate::{Error, Result, text};

/// Settings that change the result. So does any other `use_…` or `…_config` that is set, bar [`HARMLESS`].
const UNIMPLEMENTED: [&str; 6] = [
    "alora_invocation_tokens",
    "ensure_weight_tying",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
];
const HARMLESS: [&str; 3] = ["eva_config", "runtime_config", "use_rslora"];
/// The initializers that leave the base's weights as they are.
const PLAIN_INITIALIZERS: [&str; 3] = ["eva", "gaussian", "orthogonal"];
/// Each pattern is compiled, and tried on each layer.
const MOST_PATTERNS: usize = 4096;
/// The memory for one compiled pattern, and for all of a file's. A short pattern such as `(a{1000}){1000}` needs more.
const MOST_BYTES_PER_PATTERN: usize = 1 << 20;
const MOST_BYTES_OF_PATTERNS: usize = 128 << 20;

const MERGE_IN_PEFT: &str = "merge the adapter in PEFT with merge_and_unload, and give the folder that save_pretrained writes";

#[derive(Deserialize)]
pub(crate) struct PeftConfig {
    /// What messages call the file.
    #[serde(skip)]
    origin: String,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: Option<usize>,
    lora_alpha: Option<f64>,
    lora_dropout: Option<f64>,
    use_rslora: Option<bool>,
    #[serde(default)]
    target_modules: Value,
    modules_to_save: Option<Vec<String>>,
    rank_pattern: Option<Patterns<usize>>,
    alpha_pattern: Option<Patterns<f64>>,
}

impl PeftConfig {
    pub(crate) fn read(folder: &Location) -> Result<Self> {
        let file = folder.join(ADAPTER_CONFIG_FILE);
        let origin = file.to_string();
        let json = text::decode(file.read(text::LARGEST_SETTINGS)?, &origin)?;
        if let Some(problem) = unimplemented_setting(&parse_config(&json, &origin)?) {
            return Err(Error::Input(format!(
                "{origin}: {problem} is not implemented; {MERGE_IN_PEFT}"
            )));
        }

        // The text is parsed again, since a `Value` forgets the order of the patterns.
        let parsed =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&json));
        match parsed {
            Ok(config) => Ok(Self { origin, ..config }),
            Err(error) => Err(Error::Input(format!(
                "{origin}: `{}` is wrong: {}; correct it there",
                error.path(),
                error.inner()
            ))),
        }
    }

    /// The base's path, or its name on the hub with any revision.
    pub(crate) fn base(&self) -> Option<String> {
        let name = self
            .base_model_name_or_path
            .as_ref()
            .filter(|name| !name.is_empty())?;
        Some(match &self.revision {
            Some(revision) if !std::path::Path::new(name).exists() => format!("{name}@{revision}"),
            _ => name.clone(),
        })
    }

    /// Refuses the factors of embeddings, and those of LoRA's variants.
    pub(crate) fn check_kinds(&self, files: &Published) -> Result<()> {
        let is_other_kind = |name: &str| {
            name.contains(".lora_") && !name.ends_with(A_SUFFIX) && !name.ends_with(B_SUFFIX)
        };
        match files.tensors().find(|(name, _)| is_other_kind(name)) {
            Some((name, _)) => Err(self.error(format!(
                "the tensor `{name}` is of a kind of adapter that is not implemented; {MERGE_IN_PEFT}"
            ))),
            None => Ok(()),
        }
    }

    /// The adapters that `files` hold for `model`.
    pub(crate) fn adapters(&self, model: &Model, files: &Published) -> Result<Adapters> {
        let prefix = model
            .published_forms()
            .optional_prefix
            .clone()
            .unwrap_or_default();
        let known: BTreeSet<&str> = adaptable_layers(model).map(|(name, _)| name).collect();
        let is_targeted = self.target_test();

        let mut layers = BTreeMap::new();
        let mut other_tensors = BTreeSet::new();
        for (stored, _) in files.tensors() {
            let name = unwrapped(model, stored);
            if model
                .published_forms()
                .buffers
                .iter()
                .any(|skipped| skipped.matches(&name))
            {
                continue;
            }
            let Some(layer) = name.strip_suffix(A_SUFFIX).or(name.strip_suffix(B_SUFFIX)) else {
                other_tensors.extend([format!("{prefix}{name}"), name]);
                continue;
            };

            let spellings = [layer.to_owned(), format!("{prefix}{layer}")];
            let Some(layer) = spellings
                .into_iter()
                .find(|name| known.contains(name.as_str()))
            else {
                return Err(self.error(format!(
                    "the tensor `{stored}` belongs to no linear layer of the base; name the right base with --base"
                )));
            };
            // The configuration speaks of modules by their names in the file.
            let module = stored
                .trim_start_matches("base_model.model.")
                .trim_end_matches(A_SUFFIX)
                .trim_end_matches(B_SUFFIX);
            if !is_targeted(module) {
                return Err(self.error(format!(
                    "`target_modules` does not match `{module}`, which has an adapter that PEFT would ignore; correct it"
                )));
            }
            layers.insert(layer, self.factors_of(module)?);
        }
        if layers.is_empty() {
            return Err(self.error(
                "the adapter has no LoRA tensors; give a folder that PEFT saved after training"
                    .into(),
            ));
        }

        let dropout = self.lora_dropout.unwrap_or(0.0);
        if !(0.0..1.0).contains(&dropout) {
            return Err(self.error(format!(
                "`lora_dropout` is {dropout}; give a number of at least 0 and below 1"
            )));
        }
        let is_whole = |param: &&Param| {
            other_tensors.contains(param.published_as().0) && self.trains_whole(param)
        };
        Ok(Adapters {
            layers,
            rslora: self.use_rslora == Some(true),
            dropout,
            whole: model
                .params()
                .iter()
                .filter(is_whole)
                .map(|param| param.path().to_owned())
                .collect(),
        })
    }

    /// Whether PEFT trained `param`, of which it saved a copy. It also saves embeddings that it did not train.
    fn trains_whole(&self, param: &Param) -> bool {
        let is_named =
            |module: &String| modules_of(param.path()).any(|name| names_module(module, name));
        param.path().ends_with("bias") || self.modules_to_save.iter().flatten().any(is_named)
    }

    fn factors_of(&self, module: &str) -> Result<Factors> {
        // These are PEFT's defaults.
        let rank = Patterns::value_for(&self.rank_pattern, module)
            .or(self.r)
            .unwrap_or(8);
        let alpha = Patterns::value_for(&self.alpha_pattern, module)
            .or(self.lora_alpha)
            .unwrap_or(8.0);
        if !(1..=MOST_LORA_RANK).contains(&rank) || !(alpha as f32).is_finite() {
            return Err(self.error(format!(
                "`{module}` has the rank {rank} and the alpha {alpha}; give a rank of 1 to {MOST_LORA_RANK}, and a finite alpha"
            )));
        }
        Ok(Factors { rank, alpha })
    }

    /// Whether `target_modules` takes in a module. If it is an expression that only Python understands, the
    /// tensors alone decide.
    fn target_test(&self) -> impl Fn(&str) -> bool {
        let expression = self
            .target_modules
            .as_str()
            .filter(|&text| text != ALL_LINEAR);
        let expression = expression.and_then(|text| Regex::new(&format!("^(?:{text})$")).ok());
        move |module| match (&expression, self.target_modules.as_array()) {
            (Some(expression), _) => expression.is_match(module),
            (None, Some(list)) => list
                .iter()
                .filter_map(Value::as_str)
                .any(|target| names_module(target, module)),
            (None, None) => true,
        }
    }

    fn error(&self, problem: String) -> Error {
        Error::Input(format!("{}: {problem}", self.origin))
    }

    /// The configuration with which PEFT builds `adapters` on the `base` of `model`.
    pub(crate) fn of(
        adapters: &Adapters,
        model: &Model,
        base: Option<(&str, Option<&str>)>,
        modules_to_save: &BTreeSet<String>,
        has_own_biases: bool,
    ) -> Value {
        let usual = adapters.layers.values().next().copied().unwrap_or(Factors {
            rank: 8,
            alpha: 8.0,
        });
        let mut rank_pattern = BTreeMap::new();
        let mut alpha_pattern = BTreeMap::new();
        for (layer, factors) in &adapters.layers {
            if factors.rank != usual.rank {
                rank_pattern.insert(layer, factors.rank);
            }
            if factors.alpha != usual.alpha {
                alpha_pattern.insert(layer, whole_if_possible(factors.alpha));
            }
        }

        let mut weights = model
            .adapters()
            .into_keys()
            .map(|index| &model.params()[index]);
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.map(|(name, _)| name),
            "revision": base.and_then(|(_, revision)| revision),
            "inference_mode": true,
            "r": usual.rank,
            "lora_alpha": whole_if_possible(usual.alpha),
            "lora_dropout": adapters.dropout,
            "use_rslora": adapters.rslora,
            "rank_pattern": rank_pattern,
            "alpha_pattern": alpha_pattern,
            "target_modules": short_targets(adapters, model),
            "fan_in_fan_out": weights.all(Param::is_input_first),
            "bias": if has_own_biases { "all" } else { "none" },
            "modules_to_save": (!modules_to_save.is_empty()).then_some(modules_to_save),
        })
    }
}

/// Programs that serve adapters expect an integer as alpha.
fn whole_if_possible(number: f64) -> Value {
    if number.fract() == 0.0 && number.abs() < 1e15 {
        json!(number as i64)
    } else {
        json!(number)
    }
}

/// The last words of the adapted layers' names if those select no other module, and otherwise the whole names.
fn short_targets<'a>(adapters: &'a Adapters, model: &Model) -> BTreeSet<&'a str> {
    let names = || adapters.layers.keys().map(String::as_str);
    let last_words: BTreeSet<&str> = names().filter_map(|name| name.rsplit('.').next()).collect();
    let is_stray = |module: &str| {
        !adapters.layers.contains_key(module)
            && last_words.iter().any(|word| names_module(word, module))
    };

    // Stacked experts are no modules, so a parameter's own name does not count.
    let own_params = model.params().iter().filter(|param| !param.is_adapter());
    let mut modules = own_params
        .filter_map(|param| param.published_as().0.rsplit_once('.'))
        .flat_map(|(module, _)| modules_of(module));
    if modules.any(is_stray) || model.experts().is_some() {
        names().collect()
    } else {
        last_words
    }
}

/// The first setting in `config` that changes the result and is not implemented, in words.
fn unimplemented_setting(config: &Value) -> Option<String> {
    for (key, value) in config.as_object()? {
        let is_set = match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            _ => true,
        };
        let is_refused = match (key.as_str(), value.as_str()) {
            ("peft_type", Some(name)) => name != "LORA",
            ("task_type", Some(name)) => name != "CAUSAL_LM",
            ("init_lora_weights", Some(name)) => !PLAIN_INITIALIZERS.contains(&name),
            (key, _) if HARMLESS.contains(&key) => false,
            (key, _) => {
                is_set
                    && (UNIMPLEMENTED.contains(&key)
                        || key.starts_with("use_")
                        || key.ends_with("_config"))
            }
        };
        if is_refused {
            return Some(format!("`{key}` as {value}"));
        }
    }
    None
}

/// Regular expressions over the ends of modules' names, in the file's order, each with a value.
struct Patterns<T>(Vec<(Regex, T)>);

impl<T: Copy> Patterns<T> {
    fn value_for(patterns: &Option<Self>, module: &str) -> Option<T> {
        let found = patterns
            .as_ref()?
            .0
            .iter()
            .find(|(pattern, _)| pattern.is_match(module));
        found.map(|&(_, value)| value)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Patterns<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Patterns<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a number for each pattern")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        use serde::de::Error;

        let mut patterns = Vec::new();
        while let Some(entry) = entries.next_entry::<String, T>()? {
            if patterns.len() == MOST_PATTERNS {
                return Err(A::Error::custom(format!(
                    "it has more than {MOST_PATTERNS} patterns"
                )));
            }
            patterns.push(entry);
        }

        let bytes = MOST_BYTES_PER_PATTERN.min(MOST_BYTES_OF_PATTERNS / patterns.len().max(1));
        for (pattern, value) in patterns {
            let compiled = RegexBuilder::new(&format!(r"^(?:.*\.)?(?:{pattern})$"))
                .size_limit(bytes)
                .dfa_size_limit(bytes)
                .build();
            let expression = compiled.map_err(|error| {
                let problem = match error {
                    regex::Error::CompiledTooBig(_) => "too large a regular expression",
                    _ => "no regular expression without look-around",
                };
                A::Error::custom(format!("`{}` is {problem}", text::shortened(&pattern, 80)))
            })?;
            self.0.push((expression, value));
        }
        Ok(self)
    }
}
