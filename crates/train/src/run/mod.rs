//! A run folder and what is in it.

mod curve;
mod folder;
mod log;
mod metrics;
mod state;
mod tensorboard;

pub(crate) use folder::{RunFolder, checkpoint_at, newest_of, series_in};
pub(crate) use log::Log;
pub(crate) use metrics::{MetricsFile, StepMetrics};
pub(crate) use state::{RUN, RunState};
