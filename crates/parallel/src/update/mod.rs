//! The optimizer's step.
//!
//! Most optimizers treat each value on its own, so each rank updates the window that it stores
//! (`windows.rs`). Some, such as Muon, must see all of a matrix. Each such matrix then has one owner,
//! which collects it, updates it and hands out the result (`owners.rs`).
//!
//! Weights and state are moved out of their stores for an update, so that it can work in place. If
//! it fails they are lost, and the engine refuses further work.

mod owners;
mod pieces;
mod step;
mod windows;

use std::collections::BTreeMap;

pub(crate) use step::OptimizerStep;

use crate::error::Result;

/// Updates every parameter that is trained, and frees the gradients.
pub(crate) fn run(step: &OptimizerStep) -> Result<()> {
    // Every rank counts for the whole model, since every rank makes a checkpoint's manifest.
    for param in 0..step.plan.training.len() {
        if step.plan.trains(param) {
            step.stores
                .optimizer
                .set_updates(param, step.stores.optimizer.updates(param) + 1);
        }
    }

    let gradients = step.stores.gradients.take_reduced().into_iter();
    let (for_owners, for_windows): (BTreeMap<_, _>, BTreeMap<_, _>) =
        gradients.partition(|&(param, _)| step.plan.updates_whole(param));

    let result = windows::update(step, for_windows).and_then(|()| owners::update(step, for_owners));
    if result.is_err() {
        step.mark_lost_weights();
    }
    result
}
