//! Pipeline parallelism. A schedule is data, built by a pure function, checked, and run by one executor.

mod builtin;
mod executor;
mod inbox;
mod route;
mod schedule;
mod stages;
#[cfg(test)]
mod tests;
mod wire;

pub use builtin::ScheduleKind;
pub(crate) use executor::{Executor, Goal};
pub use schedule::{Action, Schedule, Work};
pub(crate) use stages::Stages;
