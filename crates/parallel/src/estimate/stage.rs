//! One rank of one stage: what it holds, and how much it computes.

use ashloom_core::kernels::Precision;

use super::costs::{Costs, PartCost};
use super::types::Workload;
use crate::layout::{Layout, Sharding};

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
    /// Those of the largest parameter that is trained.
    pub largest_trained: f64,
    /// The values that the rank stores.
    pub stored: f64,
    /// Those of them that are trained.
    pub trained_stored: f64,
    /// The values that it computes with, of the parameters that it stores only a shard of.
    pub sharded: f64,
    /// The values that are trained, of the parameters that other data ranks hold too.
    pub reduced: f64,
    /// The values that it sends to all-reduce its gradients among their replicas.
    pub sent_to_replicas: f64,
    /// The values of optimizer state that the rank stores.
    pub state: f64,
    /// The values that it writes in a save.
    pub written: f64,
    /// The number of parameters.
    pub params: f64,
}

impl Holdings {
    /// `state` is `None` for a frozen parameter.
    pub(super) fn add(&mut self, held: f64, state: Option<StateSize>, sharding: Sharding) {
        let stored = held / sharding.shards as f64;
        self.params += 1.0;
        self.held += held;
        self.stored += stored;
        self.written += stored / sharding.replicas as f64;
        if sharding.shards > 1 {
            self.sharded += held;
        }

        if let Some(state) = state {
            let state_values =
                state.per_value * stored + state.other_values / sharding.stride as f64;
            self.trained += held;
            self.largest_trained = self.largest_trained.max(held);
            self.trained_stored += stored;
            self.sent_to_replicas += 2.0 * stored * share_sent(sharding.replicas);
            self.state += state_values;
            self.written += state_values / sharding.replicas as f64;
            if sharding.shards * sharding.replicas > 1 {
                self.reduced += held;
            }
        }
    }
}

/// The share of a tensor that a rank sends in a reduce-scatter, an all-gather or an all-to-all. An
/// all-reduce is the first two.
pub(super) fn share_sent(ranks: usize) -> f64 {
    1.0 - 1.0 / ranks as f64
}

pub(super) struct Stage<'a> {
    pub work: &'a Workload<'a>,
    pub layout: &'a Layout,
    pub costs: &'a Costs,
    pub parts: Vec<usize>,
    pub holdings: Holdings,
    /// The rank's tokens of one micro-batch.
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

    /// A GPU computes with bf16 copies of the weights, and gathers those.
    pub(super) fn has_bf16_copies(&self) -> bool {
        !self.work.is_on_cpu && self.work.precision == Precision::Bf16
    }

    /// The work of `part`, over that of one forward and one backward pass. A forward pass is a third of that.
    pub(super) fn repetition(&self, part: usize) -> f64 {
        let runs_forward_twice = self.work.has_graphs || self.is_recomputed(part);
        if runs_forward_twice { 4.0 / 3.0 } else { 1.0 }
    }

    /// The operations of one micro-batch.
    pub(super) fn flops(&self) -> f64 {
        let of_part =
            |&part: &usize| self.cost(part).flops(self.work.seq_len) * self.repetition(part);
        self.tokens as f64 * self.parts.iter().map(of_part).sum::<f64>()
    }
}
