//! What a rank keeps for its optimizers.

use std::collections::BTreeMap;
use std::sync::Mutex;

use burn::Tensor;

use crate::lock::lock;

#[derive(Default)]
pub(crate) struct OptimizerState {
    /// Each parameter's tensors, in the order that its optimizer declared them. There are none before
    /// the first update or a resume, so that evaluating costs no optimizer memory.
    tensors: Mutex<BTreeMap<usize, Vec<Tensor<1>>>>,
    /// How often each parameter of the whole model has been updated.
    updates: Mutex<BTreeMap<usize, u64>>,
}

impl OptimizerState {
    pub(crate) fn tensors(&self, param: usize) -> Vec<Tensor<1>> {
        lock(&self.tensors).get(&param).cloned().unwrap_or_default()
    }

    pub(crate) fn take_tensors(&self, param: usize) -> Vec<Tensor<1>> {
        lock(&self.tensors).remove(&param).unwrap_or_default()
    }

    pub(crate) fn set_tensors(&self, param: usize, tensors: Vec<Tensor<1>>) {
        lock(&self.tensors).insert(param, tensors);
    }

    pub(crate) fn updates(&self, param: usize) -> u64 {
        lock(&self.updates).get(&param).copied().unwrap_or(0)
    }

    pub(crate) fn set_updates(&self, param: usize, count: u64) {
        lock(&self.updates).insert(param, count);
    }
}
