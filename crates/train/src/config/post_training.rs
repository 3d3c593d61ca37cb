//! The sections on adapters, preference tuning and distillation.

use serde::{Deserialize, Serialize};

use super::lenient::one_or_many;

pub(crate) const MOST_LORA_RANK: usize = 1 << 14;

/// `[lora]`: low-rank adapters, which are trained in place of the model's own weights.
///
/// A model that has adapters already goes on with them, and what is stated here must agree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraSection {
    /// The adapters' rank. Without it none are added.
    #[doc(alias = "r")]
    pub rank: Option<usize>,
    /// An adapter's product is multiplied by `alpha / rank`; by default twice the rank.
    #[doc(alias = "lora_alpha")]
    pub alpha: Option<f64>,
    /// Whether that factor is `alpha / sqrt(rank)` instead.
    #[doc(alias = "use_rslora")]
    pub rslora: bool,
    /// The rate of dropout on each adapter's input; by default none.
    #[doc(alias = "lora_dropout")]
    pub dropout: Option<f64>,
    /// The layers that get an adapter, by the end of their names, as `q_proj`, or by a pattern with `*`. By default
    /// all linear layers outside the head do.
    #[serde(deserialize_with = "one_or_many")]
    #[doc(alias = "target_modules")]
    pub targets: Vec<String>,
    /// The modules whose own weights are trained too, named likewise.
    #[serde(deserialize_with = "one_or_many")]
    #[doc(alias = "modules_to_save")]
    pub train_whole: Vec<String>,
}

/// `[dpo]`: direct preference optimization, by which records of `chosen` and `rejected` answers are trained.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DpoSection {
    /// How strongly the model is held to the reference.
    pub beta: f64,
    /// The reference's name or path, for the command line to resolve; by default the run's first weights.
    pub reference: Option<String>,
}

impl Default for DpoSection {
    fn default() -> Self {
        Self {
            beta: 0.1,
            reference: None,
        }
    }
}

/// `[distill]`: learning from a teacher's distribution over the next token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DistillSection {
    /// The teacher's name or path, for the command line to resolve.
    pub teacher: Option<String>,
    /// Divides the logits of both models.
    pub temperature: f64,
    /// The share of cross-entropy against the data's own tokens, from 0 to 1. The teacher has the rest.
    pub hard_weight: f64,
}

impl Default for DistillSection {
    fn default() -> Self {
        Self {
            teacher: None,
            temperature: 1.0,
            hard_weight: 0.0,
        }
    }
}

/// A section that is left at its defaults is not written, so that earlier releases can resume the run.
pub(super) fn is_default<T: Default + PartialEq>(section: &T) -> bool {
    *section == T::default()
}
