//! How ranks reach each other.

mod conformance;
#[cfg(any(test, feature = "nccl"))]
mod flat_bucket;
mod group;
mod hub;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod post;
mod postal;

use std::sync::Arc;

use burn::Tensor;
use burn::tensor::Device;
pub use conformance::self_test;
pub(crate) use group::{Group, Started};
pub(crate) use hub::Hub;
pub(crate) use postal::Postal;

use crate::Result;

/// An operation that all ranks of a group call together, on a bucket of flat tensors.
///
/// A tensor's shares are nearly equal ranges in rank order, the first `len % ranks` of them one value longer. Sums
/// must give every rank the same bits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the sum.
    AllReduce,
    /// Every rank gets its share of the sum.
    ReduceScatter,
    /// Every rank gives its share and gets the whole tensors, which have these lengths.
    AllGather(Vec<usize>),
}

impl Collective {
    /// Its name in messages and traces.
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllGather(_) => "all-gather",
        }
    }
}

/// A collective under way. All ranks must finish a group's collectives in the same order.
pub trait Pending: Send {
    /// Waits until the other ranks have joined. A trace shows this as waiting.
    fn wait(&mut self) -> Result<()>;
    /// Completes the operation, waiting first if need be.
    fn finish(self: Box<Self>) -> Result<Vec<Tensor<1>>>;
}

/// What one rank sends another.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Message {
    /// A small description.
    pub header: Vec<u8>,
    /// Flat tensors.
    pub tensors: Vec<Tensor<1>>,
}

impl Message {
    /// A message of these parts.
    pub fn new(header: Vec<u8>, tensors: Vec<Tensor<1>>) -> Self {
        Self { header, tensors }
    }
}

/// A transport, as seen by one rank of one group. No method may wait for a rank that has failed or ended.
///
/// Different groups may be used from different threads at once: a background save has a group of its own.
pub trait Communicator: Send + Sync {
    /// This rank's number in the group.
    fn rank(&self) -> usize;
    /// The number of ranks in the group.
    fn size(&self) -> usize;
    /// A new group of `members`, this rank among them. They alone call this, all with the same arguments.
    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>>;
    /// Starts a collective without waiting for the other ranks.
    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>>;
    /// Sends without waiting for the receiver. Messages with one tag arrive in order.
    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()>;
    /// Waits for a message.
    fn receive(&self, from: usize, tag: u64) -> Result<Message>;
    /// Gives every rank every rank's few bytes. All must name the same `operation`.
    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Whether it takes tensors on `device`. Others are given to it as copies on the CPU.
    fn carries(&self, device: &Device) -> bool {
        *device == Device::flex()
    }

    /// Called by all ranks of a group in which each will send to the next and the previous, in a ring.
    fn connect_neighbours(&self) -> Result<()> {
        Ok(())
    }

    /// Shows that this rank is at work, so that those which wait for it go on waiting.
    fn note_progress(&self) {}

    /// Whether a send holds up its rank until it is received, so that ranks must make their transfers in one order.
    #[doc(hidden)]
    fn needs_ordered_messages(&self) -> bool {
        false
    }

    /// Called by all ranks before they wait for their devices. Fails if they have started different collectives.
    #[doc(hidden)]
    fn compare_calls(&self) -> Result<()> {
        Ok(())
    }

    /// The global number of a rank that is known to have failed.
    #[doc(hidden)]
    fn failed_rank(&self) -> Option<usize> {
        None
    }
}
