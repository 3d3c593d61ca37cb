//! The choice of optimizer for one parameter.

use std::sync::Arc;

use ashloom_core::{Optimizer, Param, Result, StateSpec, Update, Updated};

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

    /// This training, unless `param` is a router's balancing bias, which follows a rule of its own.
    pub(crate) fn applied_to(self, param: &Param) -> Self {
        match param.balancing_rate() {
            Some(rate) => Self::new(Arc::new(BalanceLoad { rate }), 0.0),
            None => self,
        }
    }

    /// The optimizer's state for `param`. Each expert has state of its own, stacked as the weights are.
    pub(crate) fn state_specs(&self, param: &Param) -> Vec<StateSpec> {
        let mut specs = self.optimizer.state(&param.of_one_expert());
        if let Some(experts) = param.experts() {
            for shape in specs.iter_mut().filter_map(|spec| spec.shape.as_mut()) {
                shape.insert(0, experts);
            }
        }
        specs
    }
}

/// The update of a balancing bias, whose "gradient" is each expert's load above the mean.
struct BalanceLoad {
    rate: f32,
}

impl Optimizer for BalanceLoad {
    fn state(&self, _: &Param) -> Vec<StateSpec> {
        Vec::new()
    }

    fn update(&self, update: Update) -> Result<Updated> {
        let direction = update.gradient.into_tensor().sign();
        Ok((update.weight - direction * self.rate, Vec::new()))
    }
}
