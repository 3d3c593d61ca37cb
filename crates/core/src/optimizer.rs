//! The interface between an optimizer and the engine that holds its tensors.
//!
//! An optimizer has no tensors of its own. It declares the state that each parameter needs, and is
//! lent the weight, the gradient and that state for each update. So ZeRO can shard any optimizer.

use std::sync::Arc;

use ashloom_kernels::AdamWStep;
use burn::Tensor;

use crate::kernels::{AdamWState, AdamWUpdate, Kernels};
use crate::{Error, Param, Result};

/// A rule that turns gradients into new weights.
///
/// By default an optimizer is given any slice of a parameter, flat, and must treat each value on its own. The engine keeps,
/// shards and saves the state that the optimizer declares.
pub trait Optimizer: Send + Sync {
    /// The state that `param` needs. The state starts as zeros.
    fn state(&self, param: &Param) -> Vec<StateSpec>;

    /// Whether [`Optimizer::update`] must be given all of `param` at once, in row-major order.
    fn needs_whole(&self, _param: &Param) -> bool {
        false
    }

    /// Updates one parameter.
    fn update(&self, update: Update) -> Result<Updated>;

    /// Updates several parameters, which a GPU may do in one launch.
    #[doc(hidden)]
    fn update_all(&self, updates: Vec<Update>) -> Result<Vec<Updated>> {
        updates
            .into_iter()
            .map(|update| self.update(update))
            .collect()
    }
}

/// One tensor of an optimizer's state for one parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateSpec {
    /// The tensor's name in a checkpoint.
    pub name: &'static str,
    /// The tensor's shape, if it differs from the parameter's shape.
    pub shape: Option<Vec<usize>>,
}

impl StateSpec {
    /// A tensor of the parameter's shape, which is sharded like the parameter.
    pub fn per_value(name: &'static str) -> Self {
        Self { name, shape: None }
    }

    /// A tensor of any shape, held whole. The optimizer is then given whole parameters.
    pub fn with_shape(name: &'static str, shape: &[usize]) -> Self {
        Self {
            name,
            shape: Some(shape.to_vec()),
        }
    }
}

/// A gradient whose clipping is still to be applied, so that a fused update can clip in passing.
#[derive(Debug)]
pub struct Gradient {
    values: Tensor<1>,
    scale: f32,
    kernels: Arc<dyn Kernels>,
}

impl Gradient {
    #[doc(hidden)]
    pub fn new(values: Tensor<1>, scale: f32, kernels: Arc<dyn Kernels>) -> Self {
        Self {
            values,
            scale,
            kernels,
        }
    }

    /// The clipped gradient.
    pub fn into_tensor(self) -> Tensor<1> {
        if self.scale == 1.0 {
            self.values
        } else {
            self.values * self.scale
        }
    }
}

/// All that one parameter's update needs.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// The parameter, with its path and axes.
    pub param: Param,
    /// The parameter's values, or a shard of them; flat.
    pub weight: Tensor<1>,
    /// The gradient of `weight`.
    pub gradient: Gradient,
    /// The tensors of [`Optimizer::state`], flat and in that order.
    pub state: Vec<Tensor<1>>,
    /// The number of this update, from 1. Skipped steps are not counted.
    pub count: u64,
    /// The learning rate.
    pub lr: f64,
    /// The rate of decoupled weight decay: multiply the weight by `1 - lr * weight_decay`.
    pub weight_decay: f64,
}

/// A parameter's new values and its new state, in the shapes they came in.
pub type Updated = (Tensor<1>, Vec<Tensor<1>>);

impl Update {
    /// A first update with no state, learning rate or decay.
    #[doc(hidden)]
    pub fn new(param: Param, weight: Tensor<1>, gradient: Gradient) -> Self {
        Self {
            param,
            weight,
            gradient,
            state: Vec::new(),
            count: 1,
            lr: 0.0,
            weight_decay: 0.0,
        }
    }

    /// AdamW as one fused pass. The state must be the first and the second moment.
    pub fn adamw(self, betas: [f64; 2], eps: f64) -> Result<Updated> {
        let mut updated = Self::adamw_all(vec![self], betas, eps)?;
        Ok(updated.swap_remove(0))
    }

    /// [`Update::adamw`] on each of `updates`.
    #[doc(hidden)]
    pub fn adamw_all(updates: Vec<Self>, betas: [f64; 2], eps: f64) -> Result<Vec<Updated>> {
        let Some(kernels) = updates.first().map(|first| first.gradient.kernels.clone()) else {
            return Ok(Vec::new());
        };

        let updates = updates
            .into_iter()
            .map(|update| update.for_adamw(betas, eps))
            .collect::<Result<_>>()?;
        let states = kernels.adamw(updates)?;

        Ok(states
            .into_iter()
            .map(|state| (state.weight, vec![state.exp_avg, state.exp_avg_sq]))
            .collect())
    }

    fn for_adamw(self, betas: [f64; 2], eps: f64) -> Result<AdamWUpdate> {
        let Ok([exp_avg, exp_avg_sq]) = <[_; 2]>::try_from(self.state) else {
            return Err(Error::Model(format!(
                "AdamW needs two tensors of state for `{}`",
                self.param.path()
            )));
        };

        let bias_correction1 = 1.0 - betas[0].powf(self.count as f64);
        let bias_correction2 = 1.0 - betas[1].powf(self.count as f64);
        let step = AdamWStep {
            grad_scale: self.gradient.scale,
            betas,
            eps: eps as f32,
            decay: (1.0 - self.lr * self.weight_decay) as f32,
            step_size: (self.lr / bias_correction1) as f32,
            root_correction: bias_correction2.sqrt().recip() as f32,
        };

        let state = AdamWState {
            weight: self.weight,
            exp_avg,
            exp_avg_sq,
        };
        Ok(AdamWUpdate {
            step,
            grad: self.gradient.values,
            state,
        })
    }
}
