//! Layouts, and the engine that runs one rank's share of a model, for training loops of your own.
//!
//! ```
//! use std::sync::Arc;
//!
//! use ashloom::parallel::Error;
//! use ashloom::prelude::*;
//! use ashloom::train::optim::AdamW;
//!
//! let layout = Layout::new(1, 2, 1);
//! let builder = Engine::builder(LlamaConfig::tiny().build()?, layout.clone())
//!     .training(|_| Some(Training::new(Arc::new(AdamW::default()), 0.0)));
//!
//! // The closure runs once on each rank.
//! let losses = launch(layout.ranks(), None, |world| {
//!     let mut engine = builder.build(world)?;
//!     let sample = |_| Ok::<_, Error>(Sample::next_token(&[1, 2, 3, 4]));
//!     let batch = engine.micro_batches(2, 2, sample)?;
//!
//!     let before = engine.forward_backward(1, &batch)?.loss;
//!     engine.update(1e-3, 1.0)?;
//!     let after = engine.evaluate(1, &batch)?.loss;
//!     Ok::<_, Error>((before, after))
//! })?;
//! assert!(losses.iter().all(|(before, after)| after < before));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use ashloom_parallel::{
    Action, Communication, DeviceChoice, Edge, Engine, EngineBuilder, Error, FastPath, FrozenModel,
    Generation, HookError, Job, Layout, LoadRules, Losses, MicroStep, MicroStepHook, Precision,
    RankFailure, Result, Save, SaveReport, Schedule, ScheduleKind, Shard, SplitRules, Trace,
    Training, Weights, Work, comm, launch, launch_threads,
};
