//! Pipeline schedules. A schedule is data: for each stage, a list of actions.
//!
//! `builtin.rs` builds GPipe, 1F1B, interleaved 1F1B and zero-bubble schedules. Every [`Schedule`],
//! built-in or a user's, has been simulated and found complete and free of deadlock. Nothing here
//! touches a tensor: `pipeline/executor.rs` runs the actions.

mod action;
mod builtin;
mod checked;
mod simulate;
#[cfg(test)]
mod tests;

pub use action::{Action, Work};
pub(crate) use builtin::forward_actions;
pub use checked::Schedule;
pub(crate) use simulate::end_times;
