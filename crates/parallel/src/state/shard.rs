//! The public view of one parameter on one rank.

use std::sync::Arc;

use ashloom_core::{Param, StateSpec, host};
use ashloom_store::Region;
use burn::Tensor;

use super::stores::Stores;
use crate::plan::Plan;

/// What one rank keeps of one parameter.
pub struct Shard {
    index: usize,
    plan: Arc<Plan>,
    stores: Stores,
}

impl Shard {
    pub(crate) fn new(index: usize, plan: Arc<Plan>, stores: Stores) -> Self {
        Self {
            index,
            plan,
            stores,
        }
    }

    /// The parameter.
    pub fn param(&self) -> &Param {
        self.plan.param(self.index)
    }

    /// Which of its values are here. Other ranks may hold some of the same.
    pub fn region(&self) -> &Region {
        &self.plan.placements[&self.index].stored
    }

    /// Those values, flat.
    pub fn weight(&self) -> Tensor<1> {
        host::widen(self.stores.weights.stored(self.index))
    }

    /// Their gradient over the global batch, between the backward pass and the update, unless they are frozen.
    pub fn gradient(&self) -> Option<Tensor<1>> {
        self.stores.gradients.reduced(self.index)
    }

    /// The optimizer's state, in the order it declared; empty before the first update.
    pub fn state(&self) -> impl Iterator<Item = (StateSpec, Tensor<1>)> {
        let specs = self.plan.state_specs(self.index);
        specs
            .into_iter()
            .zip(self.stores.optimizer.tensors(self.index))
    }
}
