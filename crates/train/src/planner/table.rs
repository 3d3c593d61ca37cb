//! The planner's result, and how it is shown.

use std::fmt;

use ashloom_parallel::Layout;
use ashloom_parallel::estimate::Memory;
use indicatif::BinaryBytes;
use serde::Serialize;

const ROWS_SHOWN: usize = 10;
/// What an estimate of memory leaves out, for a model with code of its own.
pub(crate) const OWN_OPERATIONS_NOTE: &str = "what the model's own Burn operations keep is unknown and not counted; `ashloom bench` measures it";
const SIZE_COLUMNS: [&str; 6] = [
    "memory",
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "sent/step",
];

/// The layouts of one model that fit some ranks.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The number of the model's values.
    pub parameters: u64,
    /// The sequences per step that were planned for.
    pub batch: usize,
    /// Their length.
    pub seq_len: usize,
    /// Whether the activations are only a lower bound, because the model has code of its own.
    pub omits_own_operations: bool,
    /// The best way to run each `dp`, `cp`, `tp` and `pp` that fits, best first. A `cp` above 1 is
    /// listed only where it beats a smaller one.
    pub layouts: Vec<Candidate>,
}

/// One layout, and what it needs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The layout.
    #[serde(flatten)]
    pub layout: Layout,
    /// Sequences per forward pass.
    pub micro_batch: usize,
    /// That of the rank which needs most.
    pub memory: Memory,
    /// The most that one rank sends in a step.
    pub communication_bytes: u64,
    /// The share of a step that the average rank waits for other stages.
    pub pipeline_idle: f64,
    /// The size of a checkpoint.
    pub checkpoint_bytes: u64,
    /// What to give `ashloom train`.
    pub flags: String,
}

impl fmt::Display for Plan {
    /// A table of the ten best layouts.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            parameters,
            batch,
            seq_len,
            omits_own_operations,
            layouts,
        } = self;
        write!(
            f,
            "{parameters} parameters, with --batch {batch} --seq-len {seq_len}"
        )?;
        let Some(best) = layouts.first() else {
            return writeln!(f, ": no layout fits");
        };
        writeln!(
            f,
            "; a checkpoint takes {}. For each rank:\n",
            BinaryBytes(best.checkpoint_bytes)
        )?;

        for title in SIZE_COLUMNS {
            write!(f, "{title:>11} ")?;
        }
        writeln!(f, " idle  flags")?;
        for candidate in layouts.iter().take(ROWS_SHOWN) {
            let memory = &candidate.memory;
            for bytes in [
                memory.total,
                memory.weights,
                memory.gradients,
                memory.optimizer,
                memory.activations,
                candidate.communication_bytes,
            ] {
                write!(f, "{:>11} ", BinaryBytes(bytes).to_string())?;
            }
            writeln!(
                f,
                "{:>4.0}%  {}",
                100.0 * candidate.pipeline_idle,
                candidate.flags
            )?;
        }
        if *omits_own_operations {
            writeln!(f, "\nnote: {OWN_OPERATIONS_NOTE}")?;
        }
        Ok(())
    }
}
