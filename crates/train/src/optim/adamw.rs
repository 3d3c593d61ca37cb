//! AdamW. The arithmetic is in [`Update::adamw`], which has a fused kernel for each device.

use ashloom_core::{Optimizer, Param, Result, StateSpec, Update, Updated};

/// Adam with decoupled weight decay, as PyTorch's `AdamW`.
///
/// At step `t`, with `betas = [β₁, β₂]`:
///
/// ```text
/// exp_avg    = β₁ · exp_avg    + (1 − β₁) · grad
/// exp_avg_sq = β₂ · exp_avg_sq + (1 − β₂) · grad²
/// direction  = (exp_avg / (1 − β₁ᵗ)) / (√(exp_avg_sq / (1 − β₂ᵗ)) + eps)
/// weight     = (1 − lr · weight_decay) · weight − lr · direction
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    betas: [f64; 2],
    eps: f64,
}

impl AdamW {
    /// AdamW with these decay rates for the two moments, and `eps` added to the denominator.
    pub fn new(betas: [f64; 2], eps: f64) -> Self {
        Self { betas, eps }
    }
}

impl Default for AdamW {
    fn default() -> Self {
        Self::new([0.9, 0.95], 1e-8)
    }
}

impl Optimizer for AdamW {
    fn state(&self, _: &Param) -> Vec<StateSpec> {
        vec![
            StateSpec::per_value("exp_avg"),
            StateSpec::per_value("exp_avg_sq"),
        ]
    }

    fn update(&self, update: Update) -> Result<Updated> {
        update.adamw(self.betas, self.eps)
    }

    fn update_all(&self, updates: Vec<Update>) -> Result<Vec<Updated>> {
        Update::adamw_all(updates, self.betas, self.eps)
    }
}
