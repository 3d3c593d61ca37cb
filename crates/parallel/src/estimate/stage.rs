//! One rank of one stage: what it holds, and how much it computes.

use super::costs::{Costs, PartCost};
use super::types::Workload;
use crate::layout::Layout;

pub(super) const VALUE_BYTES: f64 = 4.0;

/// The size of one parameter's optimizer state.
#[derive(Clone, Copy, Default)]
pub(super) struct StateSize {
    /// How many tensors have the parameter's shape, and are sharded with it.
    pub per_value: f64,
    /// The values of all other tensors.
    pub other_values: f64,
}

/// Sums over one stage's parameters, on one rank.
#[derive(Clone, Copy, Default)]
pub(super) struct Holdings {
    /// The values that the rank computes with.
    pub held: f64,
    /// Those of them that are trained.
    pub trained: f64,
    /// The values of optimizer state that the rank stores.
    pub state: f64,
    /// The number of parameters.
    pub params: f64,
}

impl Holdings {
    /// `state` is `None` for a frozen parameter.
    pub(super) fn add(&mut self, held: f64, state: Option<StateSize>, shards: usize) {
        self.params += 1.0;
        self.held += held;
        if let Some(state) = state {
            self.trained += held;
            self.state += state.per_value * held / shards as f64 + state.other_values;
        }
    }
}

pub(super) struct Stage<'a> {
    pub work: &'a Workload<'a>,
    pub layout: &'a Layout,
    pub costs: &'a Costs,
    pub parts: Vec<usize>,
    pub holdings: Holdings,
    /// The tokens of one micro-batch.
    pub tokens: usize,
    pub micro_batches: usize,
    /// The most chunks whose activations wait for a backward pass at one time.
    pub chunks_waiting: usize,
}

impl Stage<'_> {
    pub(super) fn cost(&self, part: usize) -> &PartCost {
        &self.costs.parts[part]
    }

    pub(super) fn is_block(&self, part: usize) -> bool {
        (1..=self.work.model.block_count()).contains(&part)
    }

    pub(super) fn is_recomputed(&self, part: usize) -> bool {
        self.layout.recompute && self.is_block(part)
    }

    /// The operations of one micro-batch.
    pub(super) fn flops(&self) -> f64 {
        let mut per_token = 0.0;
        for &part in &self.parts {
            // A forward pass is a third of the work.
            let runs_forward_twice = self.work.has_graphs || self.is_recomputed(part);
            let repetition = if runs_forward_twice { 4.0 / 3.0 } else { 1.0 };
            per_token += self.cost(part).flops(self.work.seq_len) * repetition;
        }
        self.tokens as f64 * per_token
    }
}
