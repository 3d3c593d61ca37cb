//! What threads and MPI have in common: they deliver envelopes from one rank to another.
//!
//! An envelope names the operation that its sender is at. So ranks that make different calls get an
//! error that says so, where plain MPI would hang or mix up their data.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::communicator::{Collective, Message, Pending};
use crate::error::{Error, Result};

/// Delivers envelopes. Those to one address arrive in order. All ranks are global here.
pub(crate) trait Transport: Send + Sync {
    /// Sends without waiting.
    fn send(&self, address: Address, envelope: Envelope) -> Result<()>;

    /// Waits for the next envelope, which `operation` needs.
    fn receive(&self, address: &Address, operation: &Arc<str>) -> Result<Envelope>;

    /// Whether tensors are passed on without a copy, so that their size does not matter.
    fn shares_memory(&self) -> bool;

    /// Shows that `rank`, which is the caller, is at work.
    fn note_progress(&self, rank: usize);

    /// A rank that is known to have failed.
    fn failed_rank(&self) -> Option<usize> {
        None
    }

    /// The transport's own collectives, if it has any that can carry `call`.
    fn native(self: Arc<Self>, _call: &Call) -> Option<Arc<dyn NativeCollectives>> {
        None
    }

    /// Notes that this rank will not use `group` again.
    fn release(&self, _group: GroupKey) {}
}

/// Collectives that a transport runs itself, in place of those built from envelopes.
pub(crate) trait NativeCollectives {
    fn start(self: Arc<Self>, call: Call, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>>;
}

/// The same on all members of a group, and for no other group.
pub(crate) type GroupKey = u64;

/// A group, as one of its members knows it.
pub(crate) struct Membership {
    pub key: GroupKey,
    /// For messages.
    pub name: String,
    /// Each member's global rank.
    pub members: Vec<usize>,
    /// This rank's number in the group.
    pub rank: usize,
}

impl Membership {
    pub(super) fn size(&self) -> usize {
        self.members.len()
    }

    pub(super) fn global_rank(&self) -> usize {
        self.members[self.rank]
    }
}

/// One rank's call of a collective.
pub(crate) struct Call {
    pub group: Arc<Membership>,
    /// Counts the group's collectives and exchanges, from 0.
    pub number: u64,
    /// The call in words.
    pub operation: Arc<str>,
    pub collective: Collective,
    /// The whole length of each tensor.
    pub lens: Vec<usize>,
    pub dtypes: Vec<DType>,
}

impl Call {
    pub(super) fn total_len(&self) -> usize {
        self.lens.iter().sum()
    }

    /// Equal on ranks that make the same call.
    pub(super) fn digest(&self) -> u64 {
        digest_of((
            self.number,
            self.collective.name(),
            &self.lens,
            &self.dtypes,
        ))
    }

    /// The error for ranks that are at the same operation, and yet disagree.
    pub(super) fn mismatch(&self) -> Error {
        Error::Communication(format!(
            "ranks gave tensors of different lengths or types to `{}`",
            self.operation
        ))
    }
}

/// A hash that all processes of one program compute alike.
pub(super) fn digest_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Keeps apart the envelopes between two members of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// One round of the group's collective or exchange of this number.
    Collective { number: u64, round: u8 },
    /// Messages that were sent with this tag.
    Tagged(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub group: GroupKey,
    pub from: usize,
    pub to: usize,
    pub lane: Lane,
}

pub(crate) struct Envelope {
    /// What the sender is doing.
    pub operation: Arc<str>,
    /// Its tensors are on the CPU.
    pub message: Message,
}

impl Envelope {
    /// Checks that the sender is at `operation`, as the receiver is.
    pub(super) fn check(&self, address: &Address, operation: &str) -> Result<()> {
        if *self.operation == *operation {
            return Ok(());
        }
        Err(Error::Communication(format!(
            "rank {} is at `{operation}` while rank {} is at `{}`",
            address.to, address.from, self.operation
        )))
    }
}

/// Envelopes that have arrived and not yet been received.
#[derive(Default)]
pub(super) struct Mailboxes(HashMap<Address, VecDeque<Envelope>>);

impl Mailboxes {
    pub(super) fn put(&mut self, address: Address, envelope: Envelope) {
        self.0.entry(address).or_default().push_back(envelope);
    }

    pub(super) fn take(&mut self, address: &Address) -> Option<Envelope> {
        let queue = self.0.get_mut(address)?;
        let envelope = queue.pop_front();
        // Most addresses are used once.
        if queue.is_empty() {
            self.0.remove(address);
        }
        envelope
    }

    /// The first envelope at each address.
    #[cfg(feature = "mpi")]
    pub(super) fn waiting(&self) -> impl Iterator<Item = (&Address, &Envelope)> {
        self.0
            .iter()
            .filter_map(|(address, queue)| Some((address, queue.front()?)))
    }
}
