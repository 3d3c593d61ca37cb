//! The built-in schedules: GPipe, 1F1B, interleaved 1F1B and zero-bubble (ZB-H1).
//!
//! All four have one shape. A stage warms up with some forward passes, and then alternates one
//! forward pass with one backward pass until both have run out. For two stages and three
//! micro-batches, 1F1B gives:
//!
//! ```text
//! stage 0: F0 F1 B0 F2 B1 B2
//! stage 1: F0 B0 F1 B1 F2 B2
//! ```

use super::action::{Action, Work};
use super::checked::Schedule;
use crate::error::{Error, Result};
use crate::layout::{Layout, ScheduleKind};

impl Schedule {
    /// The schedule that `layout` names, for a step of `micro_batches` on each data-parallel rank.
    pub fn of(layout: &Layout, micro_batches: usize) -> Result<Self> {
        let pp = layout.pp;
        let kind = layout.schedule;
        if !micro_batches.is_multiple_of(kind.micro_batch_multiple(pp)) {
            return Err(Error::Layout(format!(
                "the {kind} schedule needs a multiple of pp {pp} micro-batches, not {micro_batches}"
            )));
        }
        let stages = (0..pp)
            .map(|stage| one_forward_one_backward(layout, stage, micro_batches))
            .collect();
        Self::new(stages, layout.chunks(), micro_batches)
    }
}

/// One stage's actions under 1F1B, or under any of its built-in variants.
fn one_forward_one_backward(layout: &Layout, stage: usize, micro_batches: usize) -> Vec<Action> {
    let mut chunks_backward = layout.chunks_on(stage);
    chunks_backward.reverse();
    let backward_actions = |work| in_rounds(work, &chunks_backward, layout.pp, micro_batches);

    // Zero-bubble does the backward pass in two halves, and fills idle time with the second.
    let splits_backward = layout.schedule == ScheduleKind::ZeroBubble;
    let mut forwards = forward_actions(layout, stage, micro_batches).into_iter();
    let backwards = backward_actions(if splits_backward {
        Work::BackwardInput
    } else {
        Work::Backward
    });
    let mut weight_gradients = backward_actions(Work::BackwardWeights).into_iter();

    let warm_up = warm_up_forwards(layout, stage, micro_batches);
    let mut actions: Vec<Action> = forwards.by_ref().take(warm_up).collect();
    for (index, backward) in backwards.into_iter().enumerate() {
        actions.extend(forwards.next());
        actions.push(backward);
        // Stage `s` holds `s` activations fewer than stage 0, so it can put off that many weight
        // gradients at the same peak memory.
        if splits_backward && index >= stage {
            actions.extend(weight_gradients.next());
        }
    }
    if splits_backward {
        actions.extend(weight_gradients);
    }
    actions
}

/// How many forward passes `stage` runs before it starts to alternate.
fn warm_up_forwards(layout: &Layout, stage: usize, micro_batches: usize) -> usize {
    let later_stages = layout.pp - 1 - stage;
    let chunks_here = layout.chunks() / layout.pp;
    match layout.schedule {
        // GPipe runs every forward pass first.
        ScheduleKind::Gpipe => chunks_here * micro_batches,
        // Megatron-LM's count: `pp` micro-batches through each chunk but the last, and two for each
        // later stage: one while the activation goes there, and one while its gradient returns.
        ScheduleKind::Interleaved if chunks_here > 1 => {
            (chunks_here - 1) * layout.pp + 2 * later_stages
        }
        // Just enough to give each later stage a micro-batch.
        _ => later_stages,
    }
}

/// A stage's forward passes, which are all of an evaluation.
pub(crate) fn forward_actions(layout: &Layout, stage: usize, micro_batches: usize) -> Vec<Action> {
    in_rounds(
        Work::Forward,
        &layout.chunks_on(stage),
        layout.pp,
        micro_batches,
    )
}

/// `work` for every chunk and micro-batch. Micro-batches go in rounds of `pp`, and each round goes
/// through all of `chunks` before the next round starts.
fn in_rounds(work: Work, chunks: &[usize], pp: usize, micro_batches: usize) -> Vec<Action> {
    let mut actions = Vec::new();
    for first in (0..micro_batches).step_by(pp) {
        for &chunk in chunks {
            for micro_batch in first..micro_batches.min(first + pp) {
                actions.push(Action::new(work, chunk, micro_batch));
            }
        }
    }
    actions
}
