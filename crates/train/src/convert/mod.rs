//! Looking into checkpoints and converting them. All of it streams within a memory budget, and builds no weights.
//!
//! Progress is shown on standard error.

mod destination;
mod export;
mod inspect;
mod reshard;

pub use destination::Destination;
pub use export::{Export, export};
pub use inspect::{Inspection, TensorSummary, inspect, verify};
pub use reshard::{import, reshard};

use crate::run::ByteProgress;
