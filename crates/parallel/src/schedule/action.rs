//! The pieces of work that a schedule puts in order.

use std::fmt;

/// A kind of work on one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// The forward pass.
    Forward,
    /// The whole backward pass.
    Backward,
    /// The half of the backward pass that the previous chunk waits for.
    BackwardInput,
    /// The other half: the weights' gradients.
    BackwardWeights,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::BackwardInput => "backward (input)",
            Self::BackwardWeights => "backward (weights)",
        })
    }
}

/// One chunk's work on one micro-batch. Receiving its input and sending its output are implied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Action {
    /// What is done.
    pub work: Work,
    /// To which chunk; it runs on stage `chunk % pp`.
    pub chunk: usize,
    /// On which micro-batch.
    pub micro_batch: usize,
}

impl Action {
    /// An action.
    pub fn new(work: Work, chunk: usize, micro_batch: usize) -> Self {
        Self {
            work,
            chunk,
            micro_batch,
        }
    }

    /// The action as other stages see it. To them a whole backward pass is the same as its first
    /// half, since both send the input's gradient.
    pub(crate) fn as_sender(self) -> Self {
        match self.work {
            Work::Backward => Self {
                work: Work::BackwardInput,
                ..self
            },
            _ => self,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} of micro-batch {} in chunk {}",
            self.work, self.micro_batch, self.chunk
        )
    }
}
