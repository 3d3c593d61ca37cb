//! The planner's result, and how it is shown.

use std::fmt;

use ashloom_parallel::Layout;
use ashloom_parallel::estimate::{Hardware, Memory};
use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

const ROWS_SHOWN: usize = 10;
/// What an estimate of memory leaves out, for a model with code of its own.
pub(crate) const OWN_OPERATIONS_NOTE: &str = "what the model's own Burn operations keep is unknown and not counted; `ashloom bench` measures it";
const SECONDS_PER_DAY: f64 = 86_400.0;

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
    /// The run's length: `run.tokens`, or else 20 for each parameter.
    pub tokens: u64,
    /// The figures that the times are estimated from.
    pub hardware: Hardware,
    /// Whether the activations are only a lower bound, because the model has code of its own.
    pub omits_own_operations: bool,
    /// The best way to run each `dp`, `cp`, `tp` and `pp` that fits, fastest first. A layout is left out if a faster one
    /// needs no more memory and sends no more.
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
    /// The estimated time of a step.
    pub step_seconds: f64,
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

impl Plan {
    /// The estimated days that the run's tokens take under `candidate`, with no time lost to saves or failures.
    pub fn days(&self, candidate: &Candidate) -> f64 {
        let steps = self.tokens.div_ceil((self.batch * self.seq_len) as u64);
        steps as f64 * candidate.step_seconds / SECONDS_PER_DAY
    }
}

impl fmt::Display for Plan {
    /// A table of the ten best layouts.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            parameters,
            batch,
            seq_len,
            hardware,
            ..
        } = self;
        write!(
            f,
            "{parameters} parameters, with --batch {batch} --seq-len {seq_len}"
        )?;
        let Some(best) = self.layouts.first() else {
            return writeln!(f, ": no layout fits");
        };
        writeln!(
            f,
            "; a checkpoint takes {}.",
            BinaryBytes(best.checkpoint_bytes)
        )?;
        writeln!(
            f,
            "Estimates for each rank, with the days for {} tokens:\n",
            HumanCount(self.tokens)
        )?;

        writeln!(
            f,
            "  s/step     days      memory activations   sent/step  idle  flags"
        )?;
        for candidate in self.layouts.iter().take(ROWS_SHOWN) {
            write!(
                f,
                "{:>8.3} {:>8.2} ",
                candidate.step_seconds,
                self.days(candidate)
            )?;
            for bytes in [
                candidate.memory.total,
                candidate.memory.activations,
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

        writeln!(
            f,
            "\nThe times assume --tflops {} --efficiency {} --memory-bandwidth {} --machine-ranks {} --link-within {} \
             --link-between {} --latency {}",
            hardware.tflops,
            hardware.efficiency,
            hardware.memory_bandwidth,
            hardware.machine_ranks,
            hardware.link_within,
            hardware.link_between,
            hardware.latency
        )?;
        if self.omits_own_operations {
            writeln!(f, "note: {OWN_OPERATIONS_NOTE}")?;
        }
        Ok(())
    }
}
