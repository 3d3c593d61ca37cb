//! Data, tensor and pipeline parallelism for any model of `ashloom-core`, and its sharded checkpoints.
//!
//! [`launch`] starts the ranks of a [`Layout`], and each builds an [`Engine`]: its share of one model.
//!
//! The modules form layers, and each imports only from those below it:
//!
//! | Layer | Modules |
//! |---|---|
//! | The interface | `engine`, `doctor`, `estimate` |
//! | The parts of a step | `pipeline`, `graphs`, `data_parallel`, `update`, `bookkeeping`, `checkpoint` |
//! | One rank's means | `runner`, `runtime`, `state`, `mesh`, `device` |
//! | Reaching other ranks | `launch`, `job`, `comm`, `trace`, `hooks`, `process` |
//! | Pure functions | `plan`, `schedule`, `layout` |

mod bookkeeping;
mod checkpoint;
pub mod comm;
mod data_parallel;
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
mod lock;
mod mesh;
mod pipeline;
mod plan;
mod process;
mod runner;
mod runtime;
mod schedule;
mod state;
mod trace;
mod update;

pub use ashloom_core::kernels::{FastPath, Precision};
pub use bookkeeping::Losses;
#[doc(hidden)]
pub use checkpoint::{AVERAGE, LAYOUT, param_of_state, unwrapped};
pub use checkpoint::{LoadRules, Save, SaveReport, SplitRules, WeightReader, Weights};
pub use device::DeviceChoice;
#[doc(hidden)]
pub use doctor::{Findings, examine};
#[doc(hidden)]
pub use engine::{DeviceProfile, KernelTime};
pub use engine::{Engine, EngineBuilder, FrozenModel, Generation};
pub use error::{Error, HookError, Result};
pub use hooks::{Communication, Edge, MicroStep, MicroStepHook};
pub use job::Job;
#[doc(hidden)]
pub use launch::threads_per_rank;
pub use launch::{RankFailure, launch, launch_threads};
pub use layout::{Layout, ScheduleKind};
#[doc(hidden)]
pub use plan::BaseLink;
pub use plan::Training;
pub use schedule::{Action, Schedule, Work};
pub use state::Shard;
pub use trace::Trace;
