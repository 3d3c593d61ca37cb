//! The tensors of one rank, in three stores that each own theirs: weights, gradients and optimizer
//! state.
//!
//! All tensors are flat, and parameters are known by their index in the model. The stores never
//! communicate. Layers and [`Shard`]s reach them through shared references, so each has a lock, which
//! only the rank's own thread takes for long.

mod fixed_point;
mod gradients;
mod optimizer;
mod shard;
mod stores;
mod weights;

pub(crate) use fixed_point::FixedPoint;
pub(crate) use gradients::{Contribution, GradientStore};
pub use shard::Shard;
pub(crate) use stores::{FirstWeights, Stores};
pub(crate) use weights::WeightStore;
