//! The bytes that one rank sends in a step.

use super::stage::{Stage, VALUE_BYTES};

pub(super) struct Traffic {
    /// Within the tensor group, which is usually one machine.
    pub tensor: f64,
    /// To other stages and other data-parallel ranks.
    pub other: f64,
}

impl Traffic {
    pub(super) fn of(stage: &Stage) -> Self {
        Self {
            tensor: VALUE_BYTES * tensor_parallel_values(stage),
            other: VALUE_BYTES * (pipeline_values(stage) + data_parallel_values(stage)),
        }
    }
}

/// The share of a tensor that a rank sends in a reduce-scatter or an all-gather. An all-reduce is both.
fn share_sent(ranks: usize) -> f64 {
    1.0 - 1.0 / ranks as f64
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

    let among_shards = (reduce_scatters * holdings.trained + all_gathers * holdings.held)
        * share_sent(layout.shards());
    let among_replicas =
        2.0 * holdings.trained / layout.shards() as f64 * share_sent(layout.replicas());
    among_shards + among_replicas
}
