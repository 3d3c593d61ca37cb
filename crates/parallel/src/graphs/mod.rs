//! Each chunk's forward and backward work, captured once on a GPU and then replayed: CUDA graphs.
//!
//! A replay overwrites its buffers, while a pipeline has several micro-batches under way. So the
//! forward graph keeps nothing, and the backward graph runs the forward pass again from the chunk's
//! input. Graphs have buffers of their own for everything, so capturing changes no state of the run.

mod buffers;
mod cache;
mod capture;
mod check;
mod work;

pub(crate) use buffers::GraphCall;
pub(crate) use cache::Graphs;
pub(crate) use check::check;
