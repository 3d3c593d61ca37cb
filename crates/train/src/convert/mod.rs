//! Looking into checkpoints and converting them.
//!
//! | function | from | to |
//! |---|---|---|
//! | [`import()`] | any model | a checkpoint |
//! | [`reshard()`] | a checkpoint | the same checkpoint, as another layout would write it |
//! | [`export()`] | any model | a Hugging Face folder, or a PEFT folder |
//! | [`average()`] | several models of one shape | a checkpoint |
//! | [`inspect()`], [`verify()`] | any model | a description |
//! | [`digest()`], [`diff()`] | one or two models | whether their values are the same |
//!
//! Tensors stream through in small windows within a memory budget, so a model may be much larger
//! than the machine's memory. Progress is shown on standard error.

mod adapter;
mod average;
mod compare;
mod destination;
mod export;
mod inspect;
mod merge;
mod reshard;
mod settings;
mod tensors;

pub use average::average;
pub use compare::{Comparison, TensorDifference, diff, digest};
pub use destination::Destination;
pub use export::{Export, export};
pub use inspect::{Inspection, TensorSummary, inspect, verify};
pub use reshard::{import, reshard};
