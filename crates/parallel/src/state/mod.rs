//! The tensors of one rank, in three stores that each own theirs: weights, gradients and optimizer state.
//!
//! All tensors are flat, and parameters are known by their index in the model. The stores do not communicate. Layers
//! reach the first two during a pass, so each store has a lock; only the rank's own thread takes it for long.

mod gradients;
mod optimizer;
mod shard;
mod weights;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use gradients::{Deferred, GradientStore};
pub(crate) use optimizer::OptimizerState;
pub use shard::Shard;
pub(crate) use weights::WeightStore;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
