//! Ashloom's language: what a model is written in.
//!
//! A [`Model`] is an [`Embed`], a list of [`Block`]s and a [`Head`]. It declares its [`Param`]s over named
//! [`Axis`] values and holds no tensors: the [`Context`] of each call supplies them. A whole value is a plain Burn
//! tensor; one that lies along an axis which a layout may cut is a [`Split`]. Nothing here names a rank.

mod architecture;
mod axis;
mod batch;
mod context;
pub mod engine;
mod error;
pub mod host;
pub mod kernels;
mod logits;
mod model;
pub mod nn;
mod ops;
mod optimizer;
mod param;
mod pattern;
mod scope;
mod split;

pub use architecture::Architecture;
pub use ashloom_kernels::Key;
pub use axis::Axis;
pub use batch::{Batch, Sample};
pub use context::{Carried, Context, Per};
pub use error::{Error, Result};
pub use logits::{CrossEntropy, Logits};
pub use model::{Block, Embed, Head, Model, ModelBuilder};
pub use optimizer::{Gradient, Optimizer, StateSpec, Update, Updated};
pub use param::{Init, Param};
pub use pattern::Pattern;
pub use scope::Scope;
pub use split::{Operand, Split};
