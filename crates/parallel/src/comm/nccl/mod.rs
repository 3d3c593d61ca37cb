//! The transport between CUDA devices. Another transport, the host's, sets it up and carries all that
//! is not a tensor.
//!
//! No call waits for the device or for another rank: each is queued on its group's stream, and overlaps
//! with the kernels launched until its result is used. NCCL hangs if ranks make different calls. So
//! ranks compare a digest of their calls once a step, and a watchdog aborts any call that outlasts the
//! job's deadline.

mod channel;
mod collective;
mod comm;
mod communicator;
mod library;
mod watchdog;

pub(crate) use communicator::Nccl;
