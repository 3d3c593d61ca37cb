//! Flash attention: the scores exist only as a tile in shared memory, so memory grows linearly with the sequence.
//!
//! The same three kernels serve tensor cores and plain units; only the products in `tiles` differ. Tiles that the
//! causal mask, a sliding window or a document's start hides completely are never visited.

mod backward;
mod forward;
mod launch;
mod problem;
mod tiles;
mod tiling;

pub(crate) use tiling::TensorCores;
