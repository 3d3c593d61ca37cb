//! The processes that were started together.

mod current;
#[cfg(feature = "mpi")]
mod ending;
mod launcher;

pub use current::Job;
pub(crate) use current::deadline;
