//! How long one rank of a stage takes.
//!
//! The collectives of tensor, context and expert parallelism stand between two computations, so their time adds to a
//! micro-batch's. Those of data parallelism run beside the computation of other parts, and only what outlasts it counts.

use ashloom_core::kernels::Precision;

use super::hardware::{Group, Hardware};
use super::stage::{Stage, VALUE_BYTES};
use super::traffic::Traffic;

/// How often each saved activation is read or written, outside the products, in both passes.
const ACTIVATION_PASSES: f64 = 6.0;
/// The share of overlapped communication that costs time all the same, since it competes for the device.
const CONTENTION: f64 = 0.1;

pub(super) struct StageTime {
    /// The forward and backward pass of one micro-batch.
    pub micro_batch: f64,
    /// What a step adds to its micro-batches: the update, and the communication around it.
    pub once: f64,
}

impl StageTime {
    pub(super) fn of(stage: &Stage, traffic: &Traffic) -> Self {
        let hardware = stage.work.hardware.for_ranks(stage.layout.ranks());
        let Stage {
            layout, holdings, ..
        } = stage;
        let micro_batches = stage.micro_batches as f64;
        let parts = stage.parts.len() as f64;

        let busy = hardware.seconds_to_compute(stage.flops())
            + hardware.seconds_in_memory(memory_traffic(stage))
            + blocking_seconds(stage, traffic, &hardware) / micro_batches;

        let shard_ranks = layout.shard_group.unwrap_or(layout.data_ranks());
        let (shards, replicas) = match layout.zero {
            0 => (1, layout.data_ranks()),
            _ => (shard_ranks, layout.data_ranks() / shard_ranks),
        };
        let shard_group = Group {
            ranks: shards,
            stride: layout.tp,
        };
        let replica_group = Group {
            ranks: replicas,
            stride: shards * layout.tp,
        };

        let reduce_scatter = hardware.seconds_in_ring(traffic.reduce_scatter, parts, shard_group);
        let all_gather = hardware.seconds_in_ring(traffic.all_gather, parts, shard_group);
        let all_reduce = hardware.seconds_in_ring(traffic.replicas, 2.0 * parts, replica_group);
        let (each_micro_batch, each_step) = match layout.zero {
            3 => (reduce_scatter + 2.0 * all_gather, all_reduce),
            2 => (reduce_scatter, all_gather + all_reduce),
            _ => (0.0, reduce_scatter + all_gather + all_reduce),
        };

        // The update reads the gradient, and reads and writes the weights and the optimizer's state.
        let updated_values = 3.0 * holdings.trained_stored + 2.0 * holdings.state;
        // An exact run waits for its sums, as if the whole stage were one part.
        let parts = if stage.work.is_exact { 1.0 } else { parts };
        let micro_batch = busy + exposed(each_micro_batch, busy, parts);
        Self {
            micro_batch,
            once: exposed(each_step, micro_batch - each_micro_batch, parts)
                + hardware.seconds_in_memory(VALUE_BYTES * updated_values),
        }
    }
}

/// What is left of `sending` when it runs beside `computing`. The first or last of the `parts` has nothing to run beside.
fn exposed(sending: f64, computing: f64, parts: f64) -> f64 {
    let hidden = (sending * (1.0 - 1.0 / parts)).min(computing.max(0.0));
    sending - (1.0 - CONTENTION) * hidden
}

/// The bytes that one micro-batch moves to and from memory, besides those that its products wait for anyway.
fn memory_traffic(stage: &Stage) -> f64 {
    let value_bytes = if stage.work.precision == Precision::Bf16 {
        2.0
    } else {
        VALUE_BYTES
    };
    let saved: f64 = stage
        .parts
        .iter()
        .map(|&part| stage.cost(part).saved * stage.repetition(part))
        .sum();
    let activations = ACTIVATION_PASSES * value_bytes * saved * stage.tokens as f64;

    // Each pass reads the weights, and the backward pass adds to the gradients.
    // An exact run writes and reads each gradient once more, and its sums are twice as large.
    let gradient_passes = if stage.work.is_exact { 6.0 } else { 2.0 };
    activations
        + 2.0 * value_bytes * stage.holdings.held
        + gradient_passes * VALUE_BYTES * stage.holdings.trained
}

/// The time of a step's communication that nothing runs beside.
fn blocking_seconds(stage: &Stage, traffic: &Traffic, hardware: &Hardware) -> f64 {
    let layout = stage.layout;
    let passes = 2.0 * (stage.parts.len() * stage.micro_batches) as f64;
    let among_data_ranks = |ranks| Group {
        ranks,
        stride: layout.tp,
    };
    let sends = 2.0 * (layout.chunks() / layout.pp * stage.micro_batches) as f64;
    let neighbours = Group {
        ranks: layout.pp.min(2),
        stride: layout.ranks() / layout.pp.min(2),
    };

    // In each pass, a block has two all-reduces of two phases each, four exchanges of heads, and two of tokens.
    hardware.seconds_to_send(
        traffic.tensor,
        4.0 * passes,
        Group {
            ranks: layout.tp,
            stride: 1,
        },
    ) + hardware.seconds_to_send(traffic.context, 4.0 * passes, among_data_ranks(layout.cp))
        + hardware.seconds_to_send(traffic.experts, 2.0 * passes, among_data_ranks(layout.ep))
        + hardware.seconds_to_send(traffic.pipeline, sends, neighbours)
}
