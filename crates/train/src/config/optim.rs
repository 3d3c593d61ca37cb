//! The section on the optimizer and the learning rate.

use ashloom_core::Pattern;
use serde::{Deserialize, Serialize};

/// `[optim]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct OptimSection {
    /// `adamw`, `sgd`, `muon` (for the blocks' matrices, with AdamW for the rest), or one that the trainer was given.
    pub name: String,
    /// The peak learning rate.
    pub lr: f64,
    /// The learning rate at the last step; by default a tenth of `lr`.
    pub min_lr: Option<f64>,
    /// `cosine`, `linear`, `wsd`, `constant`, or one that the trainer was given.
    pub schedule: String,
    /// Steps of linear warm-up; by default 5% of all.
    pub warmup: Option<u64>,
    /// The last steps, over which `wsd` decays; by default 10% of all.
    pub decay_steps: Option<u64>,
    /// AdamW's decay rates.
    pub betas: [f64; 2],
    /// Added to AdamW's denominator.
    pub eps: f64,
    /// By default 0 for SGD and 0.95 for Muon.
    pub momentum: Option<f64>,
    /// Decoupled, on parameters with two or more dimensions.
    pub weight_decay: f64,
    /// The largest global gradient norm; 0 is no limit.
    pub clip: f64,
    /// Keeps a moving average of the weights with this decay, such as 0.999, for `load.ema` to read.
    pub ema_decay: Option<f64>,
    /// How many steps in a row may have a gradient that is not finite before the run ends.
    pub max_skips: u64,
    /// Exceptions for some parameters. Where several groups state a setting, the last wins.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub group: Vec<ParamGroup>,
}

impl Default for OptimSection {
    fn default() -> Self {
        Self {
            name: "adamw".into(),
            lr: 1e-3,
            min_lr: None,
            schedule: "cosine".into(),
            warmup: None,
            decay_steps: None,
            betas: [0.9, 0.95],
            eps: 1e-8,
            momentum: None,
            weight_decay: 0.1,
            clip: 1.0,
            ema_decay: None,
            max_skips: 10,
            group: Vec::new(),
        }
    }
}

impl OptimSection {
    /// The learning rate at the last step.
    pub(crate) fn final_lr(&self) -> f64 {
        self.min_lr.unwrap_or(self.lr / 10.0)
    }
}

/// `[[optim.group]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ParamGroup {
    /// The parameters' paths. It must match at least one.
    pub pattern: Pattern,
    /// Their optimizer, by name.
    pub optimizer: Option<String>,
    /// Multiplies their learning rate.
    pub lr_scale: Option<f64>,
    /// Their weight decay, whatever their shape.
    pub weight_decay: Option<f64>,
    /// Whether they stay as they are, with no gradient and no optimizer state.
    pub frozen: Option<bool>,
}

impl ParamGroup {
    /// A group that changes nothing yet.
    pub fn new(pattern: &str) -> Self {
        Self {
            pattern: pattern.into(),
            optimizer: None,
            lr_scale: None,
            weight_decay: None,
            frozen: None,
        }
    }

    /// A group that is not trained.
    pub fn frozen(pattern: &str) -> Self {
        Self {
            frozen: Some(true),
            ..Self::new(pattern)
        }
    }
}
