//! The built-in schedules.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Action, Schedule, Work};
use crate::{Error, Layout, Result};

/// A built-in pipeline schedule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ScheduleKind {
    /// All forward passes, then all backward passes. It holds every micro-batch's activations.
    Gpipe,
    /// Alternates forward and backward once the pipeline is full, and so holds at most `pp` micro-batches.
    #[default]
    #[serde(rename = "1f1b")]
    OneFOneB,
    /// 1F1B with several chunks per stage, which divides the idle time by their number.
    Interleaved,
    /// 1F1B with weight gradients put off to fill idle time (ZB-H1): a third of the idle time at the same peak memory.
    ZeroBubble,
}

impl ScheduleKind {
    /// What the number of micro-batches must be a multiple of.
    pub(crate) fn micro_batch_multiple(self, pp: usize) -> usize {
        if self == Self::Interleaved { pp } else { 1 }
    }
}

impl fmt::Display for ScheduleKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(["gpipe", "1f1b", "interleaved", "zero-bubble"][*self as usize])
    }
}

impl Schedule {
    /// The schedule that `layout` names, for a step of `micro_batches` on each data-parallel rank.
    pub fn of(layout: &Layout, micro_batches: usize) -> Result<Self> {
        let Layout {
            pp, schedule: kind, ..
        } = *layout;
        if !micro_batches.is_multiple_of(kind.micro_batch_multiple(pp)) {
            return Err(Error::Layout(format!(
                "the {kind} schedule needs a multiple of pp {pp} micro-batches, not {micro_batches}"
            )));
        }
        Self::new(
            (0..pp)
                .map(|stage| stage_actions(layout, stage, micro_batches))
                .collect(),
            layout.chunks(),
            micro_batches,
        )
    }
}

/// Micro-batches go through a stage's chunks in rounds of `pp`; `chunks` lists those chunks in the order of travel.
fn in_rounds(work: Work, chunks: &[usize], pp: usize, micro_batches: usize) -> Vec<Action> {
    let round = |first: usize| {
        chunks.iter().flat_map(move |&chunk| {
            (first..micro_batches.min(first + pp)).map(move |micro| Action::new(work, chunk, micro))
        })
    };
    (0..micro_batches).step_by(pp).flat_map(round).collect()
}

/// A stage's forward passes, which are all of an evaluation.
pub(super) fn forward_actions(layout: &Layout, stage: usize, micro_batches: usize) -> Vec<Action> {
    let chunks: Vec<_> = (stage..layout.chunks()).step_by(layout.pp).collect();
    in_rounds(Work::Forward, &chunks, layout.pp, micro_batches)
}

fn stage_actions(layout: &Layout, stage: usize, micro_batches: usize) -> Vec<Action> {
    let (pp, is_split) = (layout.pp, layout.schedule == ScheduleKind::ZeroBubble);
    let chunks: Vec<_> = (stage..layout.chunks()).step_by(pp).rev().collect();
    let backward = in_rounds(
        if is_split {
            Work::BackwardInput
        } else {
            Work::Backward
        },
        &chunks,
        pp,
        micro_batches,
    );
    let mut weights = if is_split {
        in_rounds(Work::BackwardWeights, &chunks, pp, micro_batches)
    } else {
        Vec::new()
    }
    .into_iter();
    let mut forward = forward_actions(layout, stage, micro_batches).into_iter();

    let later_stages = pp - 1 - stage;
    let warm_up = match layout.schedule {
        ScheduleKind::Gpipe => forward.len(),
        ScheduleKind::Interleaved if chunks.len() > 1 => 2 * later_stages + (chunks.len() - 1) * pp,
        _ => later_stages,
    };
    let mut actions: Vec<_> = forward.by_ref().take(warm_up).collect();
    for (index, backward) in backward.into_iter().enumerate() {
        actions.extend(forward.next());
        actions.push(backward);
        // A later stage holds fewer activations, so it can put off that many more weight gradients.
        if index >= stage {
            actions.extend(weights.next());
        }
    }
    actions.extend(weights);
    actions
}
