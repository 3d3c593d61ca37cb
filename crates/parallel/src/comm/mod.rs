//! How ranks reach each other.
//!
//! The engine needs a [`Communicator`]: all-reduce, reduce-scatter, all-gather, all-to-all, send and
//! receive within a group of ranks. [`launch`](crate::launch) gives each rank one, and a program may
//! wrap it or bring its own, which [`self_test`] checks.
//!
//! Ranks that are threads and ranks that are MPI processes both add in rank order, so the two give
//! the same bits. Between CUDA devices NCCL carries the tensors, and adds in an order of its own.

// From the bottom up: a `Transport` delivers envelopes between threads (`threads.rs`) or processes
// (`mpi/`). `host/` makes a `Communicator` of either, and `nccl/` wraps that one. The engine sees any
// of them as a `Group`.
mod communicator;
mod conformance;
#[cfg(any(test, feature = "nccl"))]
mod flat_bucket;
mod group;
mod host;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod threads;
mod transport;

pub use communicator::{Collective, Communicator, Message, Pending};
pub use conformance::self_test;
pub(crate) use group::{Group, Started};
pub(crate) use host::HostCommunicator;
pub(crate) use threads::ThreadTransport;
