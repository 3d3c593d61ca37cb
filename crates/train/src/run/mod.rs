//! A run folder and what is in it.

mod best;
mod curve;
mod exactness;
mod folder;
mod log;
mod lookup;
mod metrics;
mod moved;
mod state;
mod tensorboard;

pub(crate) use best::Best;
pub(crate) use exactness::Exactness;
pub(crate) use folder::RunFolder;
pub(crate) use log::{ACCEPTED_CHANGE, Log, RESUMING_FROM};
pub(crate) use lookup::{checkpoint_at, checkpoint_url_of, newest_of, series_in};
pub(crate) use metrics::{LoggedSample, MetricsFile, StepMetrics};
pub use moved::follow_moved_run;
pub(crate) use state::RunState;
