//! What both ways of updating share: moving a parameter out of the stores, through its optimizer, and
//! back.

use std::sync::Arc;

use ashloom_core::kernels::Kernels;
use ashloom_core::{Gradient, Optimizer, Update, Updated, host};
use burn::Tensor;

use crate::error::{Error, Result};
use crate::mesh::Mesh;
use crate::plan::{Plan, Training};
use crate::state::Stores;

/// One step of the optimizers, on one rank.
pub(crate) struct OptimizerStep<'a> {
    pub plan: &'a Plan,
    pub mesh: &'a Mesh,
    pub kernels: &'a Arc<dyn Kernels>,
    pub stores: &'a Stores,
    pub lr: f64,
    /// Multiplies every gradient, to clip it.
    pub gradient_scale: f64,
}

impl OptimizerStep<'_> {
    pub(super) fn training(&self, param: usize) -> &Training {
        let Some(training) = &self.plan.training[param] else {
            unreachable!("only a parameter that is trained has a gradient");
        };
        training
    }

    /// Moves this rank's window of the weight and of its state out of the stores. The first update
    /// finds no state, and starts it as zeros.
    pub(super) fn take(&self, param: usize) -> Updated {
        let mut state = self.stores.optimizer.take_tensors(param);
        if state.is_empty() {
            let placement = &self.plan.placements[&param];
            for spec in self.plan.state_specs(param) {
                let len = placement.state_region(&spec).len();
                state.push(host::zeros(len, self.mesh.world.device()));
            }
        }
        (self.stores.weights.take_stored(param), state)
    }

    pub(super) fn put_back(&self, param: usize, (weight, state): Updated) {
        self.stores.weights.set_stored(param, weight);
        self.stores.optimizer.set_tensors(param, state);
    }

    /// The input of the optimizer, for a window of `param` or for all of it.
    pub(super) fn prepare(
        &self,
        param: usize,
        gradient: Tensor<1>,
        (weight, state): Updated,
    ) -> Update {
        let training = self.training(param);
        let gradient = Gradient::new(gradient, self.gradient_scale as f32, self.kernels.clone());
        let mut update = Update::new(self.plan.param(param).clone(), weight, gradient);
        update.state = state;
        update.count = self.stores.optimizer.updates(param);
        update.lr = self.lr * training.lr_scale;
        update.weight_decay = training.weight_decay;
        update
    }

    /// Runs `optimizer`, and checks that each result has the lengths of its input.
    pub(super) fn apply(
        &self,
        optimizer: &dyn Optimizer,
        updates: Vec<Update>,
    ) -> Result<Vec<Updated>> {
        self.mesh.world.transport().note_progress();
        let mut given = Vec::new();
        for update in &updates {
            given.push((update.param.index(), lengths(&update.weight, &update.state)));
        }

        let results = optimizer.update_all(updates)?;
        for ((param, given_lengths), (weight, state)) in given.into_iter().zip(&results) {
            if lengths(weight, state) != given_lengths {
                return Err(Error::Misuse(format!(
                    "the optimizer of `{}` must return tensors as long as those it got",
                    self.plan.param(param).path()
                )));
            }
        }
        Ok(results)
    }

    /// Puts NaN in place of each weight that a failed update took and did not put back, so that
    /// every window keeps its length and no lost one passes for real.
    pub(super) fn mark_lost_weights(&self) {
        for (&param, placement) in &self.plan.placements {
            let len = placement.stored.len();
            if self.stores.weights.stored(param).dims() != [len] {
                // They stay on the CPU, since the device may be what has failed.
                self.stores
                    .weights
                    .set_stored(param, host::flat(vec![f32::NAN; len]));
            }
        }
    }
}

fn lengths(weight: &Tensor<1>, state: &[Tensor<1>]) -> Vec<usize> {
    let tensors = [weight].into_iter().chain(state);
    tensors.map(|tensor| tensor.dims()[0]).collect()
}
