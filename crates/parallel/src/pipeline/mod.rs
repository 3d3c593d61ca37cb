//! Pipeline parallelism: runs one stage's share of a schedule.
//!
//! Every pass goes through here, since a run without a pipeline is a pipeline of one stage. The
//! [`Executor`] lasts as long as the engine, and starts a `StageRun` for each batch. `route.rs` says
//! whom an action receives from and sends to, `wire.rs` packs the tensors, and `inbox.rs` keeps the
//! transfers in an order that cannot deadlock.

mod around;
mod executor;
mod frozen;
mod inbox;
mod request;
mod route;
mod stage_run;
mod wire;

pub(crate) use executor::{Executor, Run};
pub(crate) use frozen::FrozenRunner;
pub(crate) use request::{Goal, Outcome, Request, Wanted};
