//! What a layout will need, worked out from the model's declarations and the schedule, with no weights.

// `costs.rs` reads the model. `stage.rs` sums that up for one rank of each stage, from which
// `memory.rs`, `traffic.rs` and `time.rs` follow. `estimator.rs` puts the stages together.
mod costs;
mod estimator;
mod hardware;
mod memory;
mod stage;
mod time;
mod traffic;
mod types;

pub use costs::flops_per_token;
pub use estimator::Estimator;
pub use hardware::Hardware;
pub use types::{Estimate, Memory, Workload};
