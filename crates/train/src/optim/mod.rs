//! Optimizers and learning-rate schedules. The built-in ones use only the public traits.

mod adamw;
mod groups;
mod muon;
mod schedule;
mod sgd;

pub use adamw::AdamW;
pub use ashloom_core::{Gradient, Optimizer, StateSpec, Update, Updated};
pub(crate) use groups::assign;
pub use muon::Muon;
pub use schedule::LrSchedule;
pub(crate) use schedule::builtin_schedule;
pub use sgd::Sgd;
