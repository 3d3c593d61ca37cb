//! A run's configuration, as in its TOML file.

pub(crate) mod check;
mod data;
pub(crate) mod diff;
mod lenient;
pub(crate) mod nesting;
mod optim;
mod post_training;
mod read;
mod sections;

pub use data::{DataFormat, DataSection, EvalSection, EvalSet, MixtureSource, RecordShape};
pub use optim::{OptimSection, ParamGroup};
pub(crate) use post_training::MOST_LORA_RANK;
pub use post_training::{DistillSection, DpoSection, LoraSection};
pub use sections::{CheckpointSection, LoadSection, RunConfig, RunSection};
