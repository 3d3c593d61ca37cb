//! A [`Communicator`](super::Communicator) for tensors in host memory, over threads or MPI.
//!
//! A collective runs in one of three ways. All add in rank order, and so give the same bits:
//!
//! - the transport's own, where it has collectives, as MPI does;
//! - `relayed.rs`, for a small bucket among many threads;
//! - `direct.rs` otherwise, in which each rank sends an envelope to each.

mod communicator;
mod direct;
mod endpoint;
mod relayed;

pub(crate) use communicator::HostCommunicator;
