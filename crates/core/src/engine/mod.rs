//! What an engine needs to run a model. Models never use this module, and `ashloom` does not export it.

mod cache;
mod input_cache;
mod pass;
mod runtime;
mod tape;

pub use ashloom_kernels::Cpu;
pub use cache::KvCache;
pub use input_cache::{CachedInput, InputCache, StepInputs};
pub use pass::{Activations, Counts, Divisor, PartOutput, Pass, Record, Term};
pub use runtime::{GradientJob, GradientPlacement, GroupRank, Runtime, Share};
pub use tape::Tape;

pub use crate::model::{Part, PublishedForms};
pub use crate::param::Fused;
