//! Optimizers and learning-rate schedules.
//!
//! An [`Optimizer`] holds no tensors. It declares the state that it needs for each parameter, and
//! the engine keeps, shards and saves that state. An update gets a flat shard of the weight, of the
//! gradient and of the state, and returns the new weight and state, so the same optimizer works
//! under every layout.
//!
//! The built-in optimizers and schedules use only the public traits.

mod adamw;
mod clip;
mod ema;
mod groups;
mod muon;
mod schedule;
mod sgd;

pub use adamw::AdamW;
pub use ashloom_core::{Gradient, Optimizer, StateSpec, Update, Updated};
pub(crate) use clip::clip_scale;
pub use ema::Ema;
pub(crate) use groups::assign;
pub use muon::Muon;
pub use schedule::LrSchedule;
pub(crate) use schedule::builtin_schedule;
pub use sgd::Sgd;
