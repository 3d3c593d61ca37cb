//! What a pass over one micro-batch is given: its inputs, its parameters and its other ranks.
//!
//! Operations and layers read all this through their context. It knows nothing of them.

mod input_cache;
mod kv_cache;
mod runtime;
mod settings;
mod site;
mod term;

pub use input_cache::{CachedInput, InputCache, StepInputs};
pub use kv_cache::KvCache;
pub use runtime::{GradientJob, GradientPlacement, GroupRank, Runtime, Share, TokenGroup};
pub use settings::Pass;
pub(crate) use site::Site;
pub use term::{Counts, Divisor, Per, Term};
