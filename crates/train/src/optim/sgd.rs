//! Stochastic gradient descent: the smallest example of an [`Optimizer`].

use ashloom_core::{Optimizer, Param, Result, StateSpec, Update, Updated};

/// Gradient descent with decoupled weight decay, and momentum as in PyTorch's `SGD`.
///
/// ```text
/// velocity = momentum · velocity + grad
/// weight   = (1 − lr · weight_decay) · weight − lr · velocity
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Sgd {
    momentum: f64,
}

impl Sgd {
    /// SGD with this momentum. With a `momentum` of 0, the optimizer keeps no state.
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

        let mut direction = gradient.into_tensor();
        if let Some(velocity) = state.pop() {
            direction = velocity * self.momentum + direction;
            state.push(direction.clone());
        }

        let decayed_weight = weight * (1.0 - lr * weight_decay);
        Ok((decayed_weight - direction * lr, state))
    }
}
// ANCHOR_END: optimizer
