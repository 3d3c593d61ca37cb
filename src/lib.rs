//! Write a transformer once, in Burn tensor code over named axes, and train it under any mix of data, tensor,
//! pipeline, context and expert parallelism.
//!
//! ```no_run
//! use ashloom::prelude::*;
//!
//! let mut config = RunConfig::default();
//! config.run.out = Some("runs/first".into());
//! config.data.paths = vec!["corpus.txt".into()];
//! config.parallel = Layout::new(2, 2, 1);
//! let summary = Trainer::new(ModelSource::fresh(&LlamaConfig::tiny())?, config).run()?;
//! println!("saved {}", summary.checkpoint);
//! # Ok::<(), ashloom::train::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | write a model | [`Model`], [`Block`] and the layers in [`nn`] |
//! | train one | [`train::Trainer`] and [`train::RunConfig`] |
//! | write your own loop | [`parallel::launch`] and [`parallel::Engine`] |
//! | read a checkpoint | [`store::Checkpoint`] |
//! | choose a layout | [`train::planner::plan`] |
//! | give your model the command line | [`cli::main`] |
//!
//! What these pages show keeps working in later releases. Hidden items, and the `ashloom-*` crates, may change.

pub mod cli;
pub mod parallel;
pub mod store;

pub use ashloom_core::{
    Architecture, Axis, Batch, Block, Carried, Context, CrossEntropy, Embed, Error, Head, Init,
    Key, Logits, Loss, Model, ModelBuilder, Objective, Operand, Param, Pattern, Per, Result,
    Sample, Scope, Split, nn,
};
#[doc(inline)]
pub use ashloom_models as models;
#[doc(inline)]
pub use ashloom_train as train;
/// The allocator that training programs should use.
///
/// A step frees and allocates the same large buffers again and again. The system's allocator hands those buffers back to the
/// kernel each time and pays a page fault for every page; this allocator keeps them.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;
/// ```
pub use mimalloc::MiMalloc as Allocator;
pub use {burn, serde, serde_json};

/// The names that most programs need.
pub mod prelude {
    pub use burn::Tensor;
    pub use burn::tensor::Int;

    pub use crate::models::{Gpt2Config, LlamaConfig};
    pub use crate::parallel::{Engine, Layout, ScheduleKind, Training, launch};
    pub use crate::train::{ModelSource, Registry, RunConfig, Sampling, Trainer, generate};
    pub use crate::{
        Architecture, Axis, Block, Context, Embed, Head, Init, Logits, Model, Param, Per, Sample,
        Scope, Split, nn,
    };
}

/// The built-in model types and their presets.
pub fn registry() -> train::Registry {
    let mut registry = train::Registry::new()
        .with::<models::MistralConfig>()
        .with::<models::Qwen2Config>()
        .with::<models::Qwen3Config>()
        .with::<models::OlmoeConfig>()
        .with::<models::Olmo2Config>()
        .with::<models::Gemma2Config>()
        .with::<models::Gemma3Config>()
        .with::<models::DeepseekV3Config>()
        .with::<models::GptNeoxConfig>()
        .with::<models::GptOssConfig>()
        .with::<models::Qwen3_5Config>()
        .with::<models::Qwen3_5MoeConfig>();

    for (name, preset) in &models::Gpt2Config::presets() {
        registry = registry.with_preset(name, preset);
    }
    for (name, preset) in &models::LlamaConfig::presets() {
        registry = registry.with_preset(name, preset);
    }
    for (name, preset) in &models::Qwen3MoeConfig::sparse_presets() {
        registry = registry.with_preset(name, preset);
    }
    registry.with_preset("mixtral-8x7b", &models::MixtralConfig::mixtral_8x7b())
}
