//! What an estimate is made from, and what it says.

use ashloom_core::Model;
use ashloom_core::kernels::Precision;
use serde::Serialize;

use super::hardware::Hardware;
use crate::plan::Training;

/// A run, apart from its layout.
pub struct Workload<'a> {
    /// The model.
    pub model: &'a Model,
    /// How each of its parameters is trained.
    pub training: &'a [Option<Training>],
    /// Sequences per step.
    pub batch: usize,
    /// Tokens per sequence.
    pub seq_len: usize,
    /// The precision.
    pub precision: Precision,
    /// Whether it runs on the CPU's kernels.
    pub is_on_cpu: bool,
    /// Whether it is captured in graphs.
    pub has_graphs: bool,
    /// Whether gradients are summed as integers.
    pub is_exact: bool,
    /// The memory budget of checkpoints, in bytes.
    pub budget: u64,
    /// What it runs on.
    pub hardware: Hardware,
}

/// One rank's memory at its peak, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// Its share of the weights, and those that it has gathered.
    pub weights: u64,
    /// Its gradients, and those on their way to other ranks.
    pub gradients: u64,
    /// Its share of the optimizer's state.
    pub optimizer: u64,
    /// What it keeps for the backward pass, and works on.
    pub activations: u64,
    /// The peak, with buffers for saving and what the allocator wastes.
    pub total: u64,
}

/// What one layout needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    /// Of a rank on each stage.
    pub stages: Vec<Memory>,
    /// The most that one rank sends in a step.
    pub communication_bytes: u64,
    /// The share of a step that the average rank waits for other stages.
    pub idle: f64,
    /// The length of a step.
    pub seconds: f64,
}
