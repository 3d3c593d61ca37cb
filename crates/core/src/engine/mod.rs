//! What an engine needs to run a model. Models never use this module, and `ashloom` does not export it.

mod cache;
mod feeds;
mod pass;
mod runtime;
mod tape;

pub use ashloom_kernels::Cpu;
pub use cache::KvCache;
pub use feeds::{Facts, Fed, Feeds};
pub use pass::{Activations, Counts, Divisor, Pass, Record, Step, Term};
pub use runtime::{Extent, GradientJob, Peers, Runtime, Share};
pub use tape::Tape;

pub use crate::model::{Part, PublishedForms};
pub use crate::param::Fused;
