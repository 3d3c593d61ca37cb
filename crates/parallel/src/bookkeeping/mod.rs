//! The few numbers that ranks add up in each step, apart from tensors.
//!
//! A step has at most three such sums, each one small collective on `f64`s:
//!
//! 1. before the forward pass, the size of the global batch (`counts.rs`);
//! 2. after the backward pass, the losses and the gradient norm together (`summary.rs`);
//! 3. in the trainer, the votes on whether to save or stop (`Engine::any_rank`).
//!
//! The second is also a step's only read from a GPU, except that an exact run reads its norm apart.

mod counts;
mod losses;
mod norm;
mod sum;
mod summary;

pub(crate) use counts::count_global_batch;
pub use losses::Losses;
pub(crate) use norm::Squares;
pub(crate) use summary::Summarizer;
