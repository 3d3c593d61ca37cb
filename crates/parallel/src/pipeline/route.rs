//! Where an action's input comes from, and where its output goes.

use crate::plan::Plan;
use crate::schedule::{Action, Work};

/// A message between two chunks.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    /// The stage at the other end.
    pub stage: usize,
    /// Unique among the messages of a step.
    pub tag: u64,
    /// The action that sends it, as [`Action::as_sender`] names it.
    pub sent_by: Action,
}

pub(super) struct Route {
    pub incoming: Option<Transfer>,
    pub outgoing: Option<Transfer>,
}

impl Route {
    pub(super) fn of(plan: &Plan, action: Action) -> Self {
        let chunk = action.chunk;
        let chunks = plan.stages.chunk_count();
        let next = (chunk + 1 < chunks).then_some(chunk + 1);
        let previous = chunk.checked_sub(1);

        let (source, destination) = match action.work {
            Work::Forward => (previous, next),
            // Gradients stop at the first part that has anything to train.
            Work::Backward | Work::BackwardInput => {
                let source = next.filter(|_| plan.needs_gradient(chunk));
                let destination = previous.filter(|&previous| plan.needs_gradient(previous));
                (source, destination)
            }
            Work::BackwardWeights => (None, None),
        };

        // A message is known by its micro-batch, its receiving chunk and its direction.
        let tag_for = |receiver: usize| {
            let slot = action.micro_batch * chunks + receiver;
            2 * slot as u64 + u64::from(action.work == Work::Forward)
        };
        let incoming = source.map(|source| Transfer {
            stage: source % plan.layout.pp,
            tag: tag_for(chunk),
            sent_by: Action::new(action.work, source, action.micro_batch).as_sender(),
        });
        let outgoing = destination.map(|destination| Transfer {
            stage: destination % plan.layout.pp,
            tag: tag_for(destination),
            sent_by: action.as_sender(),
        });
        Self { incoming, outgoing }
    }
}
