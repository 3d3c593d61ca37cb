//! Where an action's input comes from, and where its output goes.

use super::{Action, Work};
use crate::plan::Plan;

/// A message between two chunks.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    /// The stage at the other end.
    pub stage: usize,
    pub tag: u64,
    /// The action that sends it, with a whole backward pass named as its first half.
    pub sent_by: Action,
}

pub(super) struct Route {
    pub incoming: Option<Transfer>,
    pub outgoing: Option<Transfer>,
}

impl Route {
    pub(super) fn of(
        plan: &Plan,
        Action {
            work,
            chunk,
            micro_batch,
        }: Action,
    ) -> Self {
        let chunks = plan.stages.chunk_count();
        let next = Some(chunk + 1).filter(|&next| next < chunks);
        let previous = chunk.checked_sub(1);
        // Gradients stop at the first part that has anything to train.
        let needs_gradient =
            |chunk: &usize| plan.stages.parts_of(*chunk).end > plan.first_trainable_part;
        let (source, destination) = match work {
            Work::Forward => (previous, next),
            Work::Backward | Work::BackwardInput => (
                next.filter(|_| needs_gradient(&chunk)),
                previous.filter(needs_gradient),
            ),
            Work::BackwardWeights => (None, None),
        };

        let is_forward = work == Work::Forward;
        let transfer = |other: usize, sender: usize, receiver: usize| Transfer {
            stage: other % plan.layout.pp,
            tag: ((micro_batch * chunks + receiver) * 2) as u64 + u64::from(is_forward),
            sent_by: Action::new(
                if is_forward {
                    Work::Forward
                } else {
                    Work::BackwardInput
                },
                sender,
                micro_batch,
            ),
        };
        Self {
            incoming: source.map(|source| transfer(source, source, chunk)),
            outgoing: destination.map(|destination| transfer(destination, chunk, destination)),
        }
    }
}
