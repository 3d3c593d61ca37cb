//! One rank's share of a model, and the steps that all ranks take together.
//!
//! The [`Engine`] is the top of this crate. It owns the parts and calls them in order, and no part
//! knows of it. `builder.rs` makes the parts, and `steps.rs` has a training step.

mod builder;
mod exact;
mod frozen;
mod generation;
mod parts;
mod profile;
mod saving;
mod steps;
mod weights;

pub use builder::EngineBuilder;
pub use frozen::FrozenModel;
pub use generation::Generation;
pub use parts::Engine;
pub use profile::{DeviceProfile, KernelTime};
