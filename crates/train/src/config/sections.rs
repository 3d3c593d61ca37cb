//! The configuration as a whole, and its sections on the run, on loading and on saving.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ashloom_core::Pattern;
use ashloom_parallel::{DeviceChoice, FastPath, Job, Layout, LoadRules, Precision};
use ashloom_store::Budget;
use serde::{Deserialize, Serialize};

use super::data::{DataSection, EvalSection};
use super::lenient::one_or_many;
use super::optim::OptimSection;
use super::post_training::{DistillSection, DpoSection, LoraSection, is_default};

/// Everything that defines a run, one field per section of its TOML file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RunConfig {
    /// What is trained, where and for how long.
    pub run: RunSection,
    /// Settings that replace those in the model's own configuration.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub model: BTreeMap<String, serde_json::Value>,
    /// How the model's first weights are read.
    pub load: LoadSection,
    /// What it is trained on.
    pub data: DataSection,
    /// How it is spread over ranks.
    pub parallel: Layout,
    /// The optimizer and the learning rate.
    pub optim: OptimSection,
    /// Adapters.
    #[serde(skip_serializing_if = "is_default")]
    pub lora: LoraSection,
    /// Preference tuning.
    #[serde(skip_serializing_if = "is_default")]
    pub dpo: DpoSection,
    /// Distillation.
    #[serde(skip_serializing_if = "is_default")]
    pub distill: DistillSection,
    /// Validation.
    pub eval: EvalSection,
    /// Saving.
    pub checkpoint: CheckpointSection,
}

impl RunConfig {
    /// The name of the teacher, or else of DPO's reference, for the command line to resolve.
    #[doc(hidden)]
    pub fn frozen_model_name(&self) -> Option<&str> {
        let teacher = self.distill.teacher.as_deref();
        teacher.or(self.dpo.reference.as_deref())
    }

    pub(crate) fn load_rules(&self) -> LoadRules {
        let mut rules = LoadRules::default();
        rules.initialize = self.load.initialize.clone();
        rules.ignore = self.load.ignore.clone();
        rules.ema = self.load.ema;
        rules.budget = self.checkpoint.memory_budget;
        rules.grow_vocabulary = self.model.contains_key("vocab_size");
        rules
    }

    /// The files and folders of all training and validation data.
    pub(crate) fn data_paths(&self) -> Vec<&PathBuf> {
        let of_sources = self.data.source.iter().flat_map(|source| &source.paths);
        let of_sets = self.eval.set.iter().flat_map(|set| &set.paths);
        self.data
            .paths
            .iter()
            .chain(of_sources)
            .chain(&self.eval.paths)
            .chain(of_sets)
            .collect()
    }

    /// [`RunConfig::data_paths`], for changing them.
    pub(crate) fn data_paths_mut(&mut self) -> Vec<&mut PathBuf> {
        let of_sources = self
            .data
            .source
            .iter_mut()
            .flat_map(|source| &mut source.paths);
        let of_sets = self.eval.set.iter_mut().flat_map(|set| &mut set.paths);
        self.data
            .paths
            .iter_mut()
            .chain(of_sources)
            .chain(&mut self.eval.paths)
            .chain(of_sets)
            .collect()
    }
}

/// `[run]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RunSection {
    /// The model's name or path, for the command line to resolve.
    pub model: Option<String>,
    /// The run folder.
    pub out: Option<PathBuf>,
    /// The number of steps. If `epochs` or `tokens` is given, it follows from that.
    pub steps: u64,
    /// The run's length as passes over the training data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epochs: Option<f64>,
    /// The run's length as input tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    /// Sequences per step, over all ranks.
    pub batch: usize,
    /// Tokens per sequence; by default 256, or the model's positions if they are fewer.
    pub seq_len: Option<usize>,
    /// Sequences per forward pass on a rank; by default about 1,024 tokens' worth.
    pub micro_batch: Option<usize>,
    /// Fixes fresh weights, the order of samples and dropout.
    pub seed: u64,
    /// Threads per rank; by default an equal share of the cores.
    pub threads: Option<usize>,
    /// Where to compute.
    pub device: DeviceChoice,
    /// Whether several ranks may use one GPU.
    pub share_devices: bool,
    /// Whether each chunk's work on a GPU is captured once and then replayed.
    pub graphs: bool,
    /// Whether the run has [the same bits](ashloom_parallel::EngineBuilder::exact) on any number of data-parallel ranks and stages.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exact: bool,
    /// Whether to refuse a run that is not expected to fit into memory.
    pub check_memory: bool,
    /// How long another rank may go without answering or making progress.
    pub deadline_seconds: f64,
    /// The type of products and kept activations.
    pub precision: Precision,
    /// Steps between logs of each parameter's gradient, update and weight norms; 0 is none.
    pub param_norms_every: u64,
    /// The fast GPU paths not to use.
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub disabled_fast_paths: Vec<FastPath>,
}

impl RunSection {
    /// Whether the number of steps is worked out from `epochs` or `tokens`.
    pub(crate) fn derives_steps(&self) -> bool {
        self.epochs.is_some() || self.tokens.is_some()
    }
}

impl Default for RunSection {
    fn default() -> Self {
        Self {
            model: None,
            out: None,
            steps: 1000,
            epochs: None,
            tokens: None,
            batch: 12,
            seq_len: None,
            micro_batch: None,
            seed: 0,
            threads: None,
            device: DeviceChoice::default(),
            share_devices: false,
            graphs: false,
            exact: false,
            check_memory: true,
            deadline_seconds: Job::DEFAULT_DEADLINE.as_secs_f64(),
            precision: Precision::default(),
            param_norms_every: 0,
            disabled_fast_paths: Vec::new(),
        }
    }
}

/// `[load]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoadSection {
    /// Parameters that get fresh values instead of stored ones.
    #[serde(deserialize_with = "one_or_many")]
    pub initialize: Vec<Pattern>,
    /// Stored tensors that the model need not have.
    #[serde(deserialize_with = "one_or_many")]
    pub ignore: Vec<Pattern>,
    /// Whether to read the moving average that a run with `optim.ema_decay` kept, in place of its weights.
    pub ema: bool,
}

/// `[checkpoint]`. The last step is always saved.
///
/// A resumed run keeps its earlier value of each setting that is left at its default. To go back to
/// a default, state it in a file or with [`RunConfig::set`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CheckpointSection {
    /// Steps between saves; 0 is none.
    pub every: u64,
    /// Minutes between saves; 0 is none.
    pub every_minutes: f64,
    /// How many of the newest checkpoints are kept.
    pub keep: usize,
    /// Checkpoints at multiples of this step are kept as well; 0 is none.
    pub keep_every: u64,
    /// Whether each step with a new lowest `val_loss` is saved, and kept until there is a better one.
    #[serde(skip_serializing_if = "is_default")]
    pub keep_best: bool,
    /// Whether training goes on while one is written.
    pub background: bool,
    /// The memory that each rank may use to read or write one.
    pub memory_budget: Budget,
    /// An object store such as `s3://bucket/run`, which then holds them in place of the run folder.
    pub url: Option<String>,
    #[serde(skip)]
    pub(super) stated: StatedKeys,
}

/// The keys that a file or a setting gave. They play no part in comparing configurations.
#[derive(Clone, Debug, Default)]
pub(super) struct StatedKeys(pub BTreeSet<String>);

impl PartialEq for StatedKeys {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl CheckpointSection {
    /// Takes from `earlier` each setting that was neither stated nor changed from its default.
    pub(crate) fn inherit(&mut self, earlier: &Self) {
        let default = Self::default();
        macro_rules! inherit {
            ($($key:ident),*) => {$(
                if self.$key == default.$key && !self.stated.0.contains(stringify!($key)) {
                    self.$key = earlier.$key;
                }
            )*};
        }
        inherit!(
            every,
            every_minutes,
            keep,
            keep_every,
            keep_best,
            background,
            memory_budget
        );
    }
}

impl Default for CheckpointSection {
    fn default() -> Self {
        Self {
            every: 0,
            every_minutes: 30.0,
            keep: 3,
            keep_every: 0,
            keep_best: false,
            background: true,
            memory_budget: Budget::default(),
            url: None,
            stated: StatedKeys::default(),
        }
    }
}
