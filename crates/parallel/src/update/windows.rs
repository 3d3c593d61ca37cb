//! Updates by optimizers that treat each value on its own, such as AdamW. Each rank updates the
//! window that it stores, and nothing is communicated.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::host;
use burn::Tensor;

use super::step::OptimizerStep;
use crate::error::Result;

/// An optimizer is given up to this many parameters at once, so that a GPU can update them in one launch.
const MOST_AT_ONCE_ON_GPU: usize = 8;

pub(super) fn update(
    step: &OptimizerStep,
    mut gradients: BTreeMap<usize, Tensor<1>>,
) -> Result<()> {
    let mut params = Vec::new();
    for &param in gradients.keys() {
        if step.plan.placements[&param].stored.is_empty() {
            // Only other ranks change this weight, but that puts a gathered copy out of date too.
            step.stores.weights.drop_gathered(param);
        } else {
            params.push(param);
        }
    }

    // A CPU gains nothing from a batch, and frees each gradient sooner without one.
    let is_on_cpu = host::is_cpu(step.mesh.world.device());
    let most_at_once = if is_on_cpu { 1 } else { MOST_AT_ONCE_ON_GPU };

    let optimizer_of = |param: usize| &step.training(param).optimizer;
    let share_optimizer = |&a: &usize, &b: &usize| Arc::ptr_eq(optimizer_of(a), optimizer_of(b));
    for run in params.chunk_by(share_optimizer) {
        for batch in run.chunks(most_at_once) {
            let mut updates = Vec::new();
            for (param, gradient) in batch
                .iter()
                .filter_map(|param| gradients.remove_entry(param))
            {
                updates.push(step.prepare(param, gradient, step.take(param)));
            }
            let results = step.apply(optimizer_of(batch[0]).as_ref(), updates)?;
            for (&param, updated) in batch.iter().zip(results) {
                step.put_back(param, updated);
            }
        }
    }
    Ok(())
}
