//! What an engine needs to run a model. Models never use this module, and `ashloom` does not export
//! it.
//!
//! An engine implements [`Runtime`], which gives layers their parameters and their collectives. For
//! each micro-batch the engine makes a [`Pass`], and calls [`Pass::forward`] once for each part.
//! Each call returns the [`Activations`] for the next part, some [`Term`]s to log, and a [`Tape`].
//! The backward pass is [`Tape::backward`] on each tape, last part first.
//!
//! No autodiff graph spans two parts. So between any two parts the engine is free to send
//! activations to another pipeline stage, to gather or free parameters, or to recompute.

mod input_cache;
mod kv_cache;
mod pass;
mod runtime;
mod site;
mod tape;
mod term;

pub use ashloom_kernels::Cpu;
pub use input_cache::{CachedInput, InputCache, StepInputs};
pub use kv_cache::KvCache;
pub use pass::{Activations, PartOutput, Pass, Record};
pub use runtime::{GradientJob, GradientPlacement, GroupRank, Runtime, Share};
pub(crate) use site::Site;
pub use tape::Tape;
pub use term::{Counts, Divisor, Per, Term};

pub use crate::model::{Part, PublishedForms};
pub use crate::param::Fused;
