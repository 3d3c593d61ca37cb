//! The choice of optimizer for one parameter.

use std::sync::Arc;

use ashloom_core::Optimizer;

/// How one parameter is trained.
#[derive(Clone)]
#[non_exhaustive]
#[doc(alias = "param_group")]
pub struct Training {
    /// Its optimizer.
    pub optimizer: Arc<dyn Optimizer>,
    /// Multiplies the learning rate.
    pub lr_scale: f64,
    /// Its rate of decoupled weight decay.
    pub weight_decay: f64,
}

impl Training {
    /// Training by `optimizer` at the full learning rate.
    pub fn new(optimizer: Arc<dyn Optimizer>, weight_decay: f64) -> Self {
        Self {
            optimizer,
            lr_scale: 1.0,
            weight_decay,
        }
    }
}
