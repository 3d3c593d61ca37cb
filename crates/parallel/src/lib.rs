//! Data, tensor and pipeline parallelism for any model of `ashloom-core`, and its sharded checkpoints.
//!
//! [`launch`] starts the ranks of a [`Layout`], and each builds an [`Engine`]: its share of one model.

mod checkpoint;
pub mod comm;
mod data;
mod device;
mod doctor;
mod engine;
mod error;
pub mod estimate;
mod graphs;
mod hooks;
mod job;
mod launch;
mod layout;
mod mesh;
mod pipeline;
mod placement;
mod plan;
mod runtime;
mod state;
mod tensor;
mod trace;

pub use ashloom_core::kernels::{FastPath, Precision};
#[doc(hidden)]
pub use checkpoint::{LAYOUT, param_of_state};
pub use checkpoint::{LoadRules, Save, SaveReport, SplitRules, WeightReader, Weights};
pub use device::DeviceChoice;
pub use engine::{Engine, EngineBuilder, Generation, Losses};
pub use error::{Error, Result};
pub use hooks::{Communication, Edge, HookError, MicroStep, MicroStepHook};
pub use job::Job;
pub use launch::{RankFailure, launch, launch_threads};
pub use layout::Layout;
pub use pipeline::{Action, Schedule, ScheduleKind, Work};
pub use plan::Training;
pub use state::Shard;
pub use trace::Trace;
#[doc(hidden)]
pub use {
    doctor::Findings, doctor::examine, engine::DeviceProfile, engine::KernelTime,
    launch::threads_per_rank,
};
