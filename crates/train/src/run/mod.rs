//! A run folder and what is in it.

mod folder;
mod log;
mod metrics;
mod progress;
mod state;

pub(crate) use folder::{RunFolder, checkpoints_in, step_of};
pub(crate) use log::Log;
pub(crate) use metrics::{MetricsFile, StepMetrics};
pub(crate) use progress::Progress;
pub(crate) use state::{MODEL, RunState, saved_tokenizer};
