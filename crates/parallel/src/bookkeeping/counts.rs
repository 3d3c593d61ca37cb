//! The size of the global batch, by which every loss and so every gradient is divided.

use ashloom_core::Batch;
use ashloom_core::engine::Counts;

use crate::comm::Group;
use crate::error::Result;
use crate::plan::Plan;

/// Checks this rank's micro-batches, and adds their sizes to those of the other data-parallel ranks.
pub(crate) fn count_global_batch(
    plan: &Plan,
    data_group: &Group,
    micro_batches: &[Batch],
) -> Result<Counts> {
    let mut tokens = 0;
    let mut targets = 0;
    let mut sequences = 0;
    let mut scored_sequences = 0;
    for batch in micro_batches {
        plan.model.check_batch(batch)?;
        plan.layout.check_seq_len(batch.seq_len())?;
        tokens += batch.rows().len() * batch.seq_len();
        targets += batch.target_count();
        sequences += batch.rows().len();
        scored_sequences += batch
            .samples()
            .iter()
            .filter(|sample| sample.is_scored())
            .count();
    }

    // Naming the number makes ranks that differ in it fail here, not in the middle of a reduction.
    let operation = format!("a batch of {} micro-batches", micro_batches.len());
    // An `f64` counts exactly up to 2^53.
    let own = [tokens, targets, sequences, scored_sequences].map(|count| count as f64);
    let sums = data_group.all_reduce_numbers(&operation, &own)?;
    Ok(Counts {
        tokens: sums[0] as u64,
        targets: sums[1] as u64,
        sequences: sums[2] as u64,
        scored_sequences: sums[3] as u64,
    })
}
