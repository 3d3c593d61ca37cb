//! The stores together.

use std::collections::BTreeSet;
use std::sync::Arc;

use ashloom_core::kernels::Kernels;

use super::gradients::GradientStore;
use super::optimizer::OptimizerState;
use super::weights::WeightStore;

/// Handles to all tensors of one rank. A clone shares them.
#[derive(Clone)]
pub(crate) struct Stores {
    pub weights: Arc<WeightStore>,
    pub gradients: Arc<GradientStore>,
    pub optimizer: Arc<OptimizerState>,
    /// The weights that the run began with, if they are its frozen model.
    pub first_weights: Option<FirstWeights>,
}

/// A model's weights before any training. Those that never change share their memory with the model's own.
#[derive(Clone)]
pub(crate) struct FirstWeights {
    pub store: Arc<WeightStore>,
    /// The parameters of the whole model that are or were trained. Checkpoints keep their first values.
    pub changed: Arc<BTreeSet<usize>>,
}

impl Stores {
    pub(crate) fn new(kernels: Arc<dyn Kernels>) -> Self {
        Self {
            weights: Arc::new(WeightStore::new(kernels)),
            gradients: Arc::default(),
            optimizer: Arc::default(),
            first_weights: None,
        }
    }
}
