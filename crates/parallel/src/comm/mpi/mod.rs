//! The transport between the processes of `mpirun` or `srun`.
//!
//! Tensors travel in MPI's own non-blocking collectives, on flat buckets. Two things are added to them:
//!
//! - **The same bits as threads.** MPI's sums add in an order of their own. So a reduce-scatter is an
//!   all-to-all and then a local sum in rank order, and an all-reduce goes on with an all-gather.
//! - **The name of a silent rank.** A rank that waits asks the others whether they are alive, and
//!   whether they have joined the collective.
//!
//! One thread at a time calls MPI, through the lock around the `ProgressEngine`. A thread of its own
//! polls that engine, so that transfers move on and questions are answered while the rank computes.

mod bucket;
mod contents;
mod flight;
mod frame;
mod groups;
mod liveness;
mod progress;
mod requests;
mod session;
mod transport;
mod wait;
mod watchdog;
mod wire;

pub(crate) use session::Session;
