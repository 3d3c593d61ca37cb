//! Ashloom's language: what a model is written in.
//!
//! A [`Model`] is an [`Embed`], a list of [`Block`]s and a [`Head`]. A model declares its [`Param`]s over named
//! [`Axis`] values and holds no tensors: the [`Context`] of each call supplies the values. A whole value is a plain Burn
//! tensor. A value that lies along an axis which a layout may cut is a [`Split`]. Nothing here names a rank.
//!
//! The crate has five levels, each of which imports only from those below it:
//!
//! | Module | Job |
//! |---|---|
//! | [`engine`] | runs one part of a model, forward or backward |
//! | [`nn`] | layers: they declare parameters, check axes and choose collectives |
//! | `ops` | differentiable operations: they record Burn's tape |
//! | `context`, `pass` | what one call of one part is given |
//! | [`kernels`] | the arithmetic, for each kind of device |

#[doc(hidden)]
pub mod adapter;
mod architecture;
mod axis;
mod batch;
mod context;
#[doc(hidden)]
pub mod doctest;
pub mod engine;
mod error;
mod factors;
pub mod host;
pub mod kernels;
mod logits;
mod logits_form;
mod model;
pub mod nn;
mod objective;
mod ops;
mod optimizer;
mod param;
mod part;
mod pass;
mod pattern;
mod published_forms;
mod scope;
mod split;
mod split_map;

pub use architecture::Architecture;
pub use ashloom_kernels::Key;
pub use axis::Axis;
pub use batch::{Batch, Sample};
pub use context::{Carried, Context};
pub use error::{Error, Result};
pub use logits::CrossEntropy;
pub use logits_form::Logits;
pub use model::{Block, Embed, Head, Model, ModelBuilder};
pub use objective::{Loss, Objective};
pub use optimizer::{Gradient, Optimizer, StateSpec, Update, Updated};
pub use param::{Init, Param};
pub use pass::Per;
pub use pattern::Pattern;
pub use scope::Scope;
pub use split::Split;
pub use split_map::Operand;
