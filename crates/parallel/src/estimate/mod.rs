//! What a layout will need, worked out from the model's declarations and the schedule, with no weights.

// `costs.rs` reads the model. `stage.rs` sums that up for one rank of each stage, from which
// `memory.rs` and `traffic.rs` follow. `estimator.rs` puts the stages together.
mod costs;
mod estimator;
mod memory;
mod stage;
mod traffic;
mod types;

pub use costs::flops_per_token;
pub use estimator::Estimator;
pub use types::{Estimate, Memory, Workload};
