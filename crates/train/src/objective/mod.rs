//! Losses that a run chooses for any model: preference tuning and distillation.
//!
//! Both are [`Objective`](ashloom_core::Objective)s, written against the public API alone. One of your own goes to
//! [`Trainer::objective`](crate::Trainer::objective).

mod choice;
mod distillation;
mod preference;

pub(crate) use choice::Choice;
pub use distillation::Distillation;
pub(crate) use preference::metric;
pub use preference::{Answers, Dpo};
