use ashloom_core::{Optimizer, Param, Result, StateSpec, Update, Updated};

/// Adam with decoupled weight decay, as PyTorch's `AdamW`.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    betas: [f64; 2],
    eps: f64,
}

impl AdamW {
    /// AdamW with these decay rates for its two moments, and `eps` added to its denominator.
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
