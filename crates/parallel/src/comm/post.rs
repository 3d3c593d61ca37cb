//! What the local and the MPI transport have in common: letters from one rank to another.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Message;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Channel {
    /// The group's nth collective, and which of its rounds.
    Collective(u64, u8),
    Tagged(u64),
}

/// `from` and `to` are global ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub group: Arc<str>,
    pub from: usize,
    pub to: usize,
    pub channel: Channel,
}

pub(crate) struct Letter {
    pub operation: Arc<str>,
    /// Its tensors are on the host.
    pub message: Message,
}

/// Delivers letters. Those to one address arrive in order.
pub(crate) trait Post: Send + Sync {
    /// Sends without waiting.
    fn send(&self, address: Address, letter: Letter) -> Result<()>;
    /// Waits for the next letter, which `operation` needs.
    fn collect(&self, address: &Address, operation: &Arc<str>) -> Result<Letter>;
    /// Whether tensors are passed on without a copy, so that the number of their bytes does not matter.
    fn shares_memory(&self) -> bool;
    fn note_progress(&self) {}
    /// A rank that is known to have failed.
    fn failed_rank(&self) -> Option<usize> {
        None
    }
}

impl Letter {
    /// Its message, if the sender is at the same `operation`.
    pub(super) fn open(
        self,
        Address { from, to, .. }: &Address,
        operation: &str,
    ) -> Result<Message> {
        if *self.operation == *operation {
            return Ok(self.message);
        }
        Err(Error::Communication(format!(
            "rank {to} is at `{operation}` while rank {from} is at `{}`",
            self.operation
        )))
    }
}
