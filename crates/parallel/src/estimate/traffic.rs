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
    /// To other stages and other data-parallel ranks.
    pub other: f64,
}

impl Traffic {
    pub(super) fn of(stage: &Stage) -> Self {
        Self {
            tensor: VALUE_BYTES * tensor_parallel_values(stage),
            context: VALUE_BYTES * all_to_all_values(stage, stage.layout.cp, |cost| cost.attended),
            experts: VALUE_BYTES
                * all_to_all_values(stage, stage.layout.ep, |cost| cost.dispatched),
            other: VALUE_BYTES * (pipeline_values(stage) + data_parallel_values(stage)),
        }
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

fn data_parallel_values(stage: &Stage) -> f64 {
    let Stage {
        layout, holdings, ..
    } = stage;
    let micro_batches = stage.micro_batches as f64;
    let reduce_scatters = if layout.zero >= 2 { micro_batches } else { 1.0 };
    let all_gathers = if layout.zero == 3 {
        2.0 * micro_batches
    } else {
        1.0
    };

    let scattered = holdings.trained - holdings.trained_stored;
    let gathered = holdings.held - holdings.stored;
    reduce_scatters * scattered + all_gathers * gathered + holdings.sent_to_replicas
}
