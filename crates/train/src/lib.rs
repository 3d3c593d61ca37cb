//! Ashloom's trainer: run configuration, data, optimizers, the loop, evaluation and generation.
//!
//! It knows no particular model. A [`ModelSource`] supplies one, from code or through a [`Registry`].

mod agreement;
mod base_search;
#[doc(hidden)]
pub mod bench;
mod compression;
pub mod config;
pub mod convert;
pub mod data;
mod digest;
mod error;
mod evaluate;
mod generate;
mod hub;
mod lora;
mod memory;
mod model_files;
pub mod objective;
pub mod optim;
mod outputs;
pub mod planner;
mod progress;
mod reading;
mod registry;
mod report;
mod run;
mod source;
mod step_name;
pub mod testing;
mod text;
mod tokenizer;
mod trainer;

pub use config::RunConfig;
pub use error::{Error, Result};
pub use evaluate::{Choices, Evaluation, Preferences, evaluate, evaluate_against};
#[doc(hidden)]
pub use evaluate::{Scores, evaluate_in_detail};
#[doc(hidden)]
pub use generate::{ChatUser, chat, read_prompts};
pub use generate::{Completion, Sampling, generate, generate_each, generate_with};
pub use registry::Registry;
#[doc(hidden)]
pub use report::report;
#[doc(hidden)]
pub use run::follow_moved_run;
pub use source::ModelSource;
#[doc(hidden)]
pub use text::escape_controls;
pub use tokenizer::Tokenizer;
pub use trainer::{Moment, Summary, TrainHook, Trainer};
