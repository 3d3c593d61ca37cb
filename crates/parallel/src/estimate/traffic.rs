//! The bytes that one rank sends in a step.

use super::costs::PartCost;
use super::stage::{Stage, VALUE_BYTES, share_sent};

pub(super) struct Traffic {
    /// Within the tensor group, which is usually one machine.
    pub tensor: f64,
    /// Within the context-parallel group.
    pub context: f64,
    /// Within the expert-parallel group.
    pub experts: f64,
    /// To other stages.
    pub pipeline: f64,
    /// In one reduce-scatter of all gradients. From ZeRO 2 on, each micro-batch has one.
    pub reduce_scatter: f64,
    /// In one all-gather of all weights. Under ZeRO 3, each micro-batch has two.
    pub all_gather: f64,
    /// To all-reduce the gradients among their replicas.
    pub replicas: f64,
}

impl Traffic {
    pub(super) fn of(stage: &Stage) -> Self {
        let Stage {
            layout, holdings, ..
        } = stage;
        let weight_bytes = if stage.has_bf16_copies() {
            2.0
        } else {
            VALUE_BYTES
        };
        // An exact run reduces integers of twice the size, and all-gathers floats.
        let reduced_bytes = if stage.work.is_exact {
            2.0 * VALUE_BYTES
        } else {
            VALUE_BYTES
        };
        Self {
            tensor: VALUE_BYTES * tensor_parallel_values(stage),
            context: VALUE_BYTES * all_to_all_values(stage, layout.cp, |cost| cost.attended),
            experts: VALUE_BYTES * all_to_all_values(stage, layout.ep, |cost| cost.dispatched),
            pipeline: VALUE_BYTES * pipeline_values(stage),
            reduce_scatter: reduced_bytes * (holdings.trained - holdings.trained_stored),
            all_gather: weight_bytes * (holdings.held - holdings.stored),
            replicas: (reduced_bytes + VALUE_BYTES) / 2.0 * holdings.sent_to_replicas,
        }
    }

    pub(super) fn total(&self, stage: &Stage) -> f64 {
        let micro_batches = stage.micro_batches as f64;
        let reduce_scatters = if stage.layout.zero >= 2 {
            micro_batches
        } else {
            1.0
        };
        let all_gathers = if stage.layout.zero == 3 {
            2.0 * micro_batches
        } else {
            1.0
        };
        let data_parallel =
            reduce_scatters * self.reduce_scatter + all_gathers * self.all_gather + self.replicas;
        self.tensor + self.context + self.experts + self.pipeline + data_parallel
    }
}

fn step_tokens(stage: &Stage) -> f64 {
    stage.tokens as f64 * stage.micro_batches as f64
}

fn tensor_parallel_values(stage: &Stage) -> f64 {
    // A block all-reduces the hidden state twice in each pass: for attention, and for the MLP.
    let all_reduces_of = |&part: &usize| {
        if stage.is_recomputed(part) {
            6.0
        } else if stage.is_block(part) {
            4.0
        } else {
            1.0
        }
    };
    let all_reduces: f64 = stage.parts.iter().map(all_reduces_of).sum();
    all_reduces * 2.0 * share_sent(stage.layout.tp) * step_tokens(stage) * stage.costs.hidden
}

/// `per_token` gives the values that a part's forward pass trades among `ranks`, for each token.
fn all_to_all_values(stage: &Stage, ranks: usize, per_token: fn(&PartCost) -> f64) -> f64 {
    let of_part = |&part: &usize| {
        let passes = if stage.is_recomputed(part) { 3.0 } else { 2.0 };
        passes * per_token(stage.cost(part))
    };
    stage.parts.iter().map(of_part).sum::<f64>() * share_sent(ranks) * step_tokens(stage)
}

fn pipeline_values(stage: &Stage) -> f64 {
    let layout = stage.layout;
    if layout.pp == 1 {
        return 0.0;
    }
    // Each chunk sends its activations forward, and their gradients backward.
    let sends = 2 * layout.chunks() / layout.pp;
    sends as f64 * step_tokens(stage) * stage.costs.passed
}
