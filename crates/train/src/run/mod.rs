//! A run folder and what is in it.

mod curve;
mod folder;
mod log;
mod metrics;
mod moved;
mod state;
mod tensorboard;

pub(crate) use folder::{RunFolder, checkpoint_at, checkpoint_url_of, newest_of, series_in};
pub(crate) use log::Log;
pub(crate) use metrics::{MetricsFile, StepMetrics};
pub use moved::follow_moved_run;
pub(crate) use state::RunState;
