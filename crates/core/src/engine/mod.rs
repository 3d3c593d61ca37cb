//! What an engine needs to run a model. Models never use this module, and `ashloom` does not export
//! it.
//!
//! An engine implements [`Runtime`], which gives layers their parameters and their collectives. For
//! each micro-batch the engine makes a [`Pass`], and calls [`Pass::forward`] once for each part.
//! Each call returns the [`Activations`] for the next part and some [`Term`]s to log, and adds the
//! part to a [`Tape`]. The backward pass is [`Tape::backward`].
//!
//! Both passes come back to the engine between any two parts. So it is free to send activations to
//! another pipeline stage, to gather or free parameters, or to recompute.

mod forward;
mod log_probs;
mod probe;
mod tape;
mod trial;

pub use ashloom_kernels::Cpu;
pub use forward::{Activations, PartOutput, Record};
pub use log_probs::Guess;
pub use tape::Tape;

pub use crate::param::Fused;
pub use crate::part::Part;
pub use crate::pass::{
    CachedInput, Counts, Divisor, GradientJob, GradientPlacement, GroupRank, InputCache, KvCache,
    Pass, Per, Runtime, Share, StepInputs, Term, TokenGroup,
};
pub use crate::published_forms::PublishedForms;
