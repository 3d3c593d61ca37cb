use ashloom_core::{Optimizer, Param, Result, StateSpec, Update, Updated};

/// Gradient descent with decoupled weight decay, and momentum as in PyTorch's `SGD`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sgd {
    momentum: f64,
}

impl Sgd {
    /// With a `momentum` of 0 it keeps no state.
    pub fn new(momentum: f64) -> Self {
        Self { momentum }
    }
}

// ANCHOR: optimizer
impl Optimizer for Sgd {
    fn state(&self, _: &Param) -> Vec<StateSpec> {
        if self.momentum > 0.0 {
            vec![StateSpec::per_value("velocity")]
        } else {
            Vec::new()
        }
    }

    fn update(&self, update: Update) -> Result<Updated> {
        let Update {
            weight,
            gradient,
            mut state,
            lr,
            weight_decay,
            ..
        } = update;
        let direction = match state.pop() {
            Some(velocity) => state
                .push_mut(velocity * self.momentum + gradient.into_tensor())
                .clone(),
            None => gradient.into_tensor(),
        };
        Ok((weight * (1.0 - lr * weight_decay) - direction * lr, state))
    }
}
// ANCHOR_END: optimizer
