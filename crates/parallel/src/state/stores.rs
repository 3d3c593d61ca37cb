//! The three stores together.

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
}

impl Stores {
    pub(crate) fn new(kernels: Arc<dyn Kernels>) -> Self {
        Self {
            weights: Arc::new(WeightStore::new(kernels)),
            gradients: Arc::default(),
            optimizer: Arc::default(),
        }
    }
}
