//! A run's configuration, as in its TOML file.

mod check;
mod data;
pub(crate) mod diff;
mod lenient;
mod optim;
mod read;
mod sections;

pub use data::{DataFormat, DataSection, EvalSection, EvalSet, MixtureSource, RecordShape};
pub use optim::{OptimSection, ParamGroup};
pub use sections::{CheckpointSection, LoadSection, RunConfig, RunSection};
