//! What follows from a model and a layout alone: which rank holds, stores and updates which values.
//!
//! Everything here is a pure function, so all ranks reach the same answers without communicating.
//! [`Placement::of`] is the one place that decides where a parameter's values are. Gathering,
//! gradient reduction, the gradient norm, checkpoints and the memory estimate all read it.

mod base;
mod check;
mod placement;
mod rank_plan;
mod stages;
pub(crate) mod tensor_parallel;
mod training;

pub use base::BaseLink;
pub(crate) use placement::Placement;
pub(crate) use rank_plan::Plan;
pub(crate) use stages::Stages;
pub use training::Training;
