//! The terms of the loss, and the other values that a step logs.
//!
//! A rank reports sums and never means. The engine adds the sums over micro-batches and ranks, and
//! then divides by a count of the global batch. So no result depends on how the batch was divided.

use burn::Tensor;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, host};

/// What a loss term is divided by. Each is counted over the global batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Per {
    /// The number of input tokens.
    Token,
    /// The number of unmasked targets.
    Target,
    /// The number of sequences.
    Sequence,
    /// The number of sequences that have an unmasked target. A batch's padding has none.
    ScoredSequence,
}

/// The size of a global batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Input tokens.
    pub tokens: u64,
    /// Unmasked targets.
    pub targets: u64,
    /// Sequences.
    pub sequences: u64,
    /// Sequences with an unmasked target.
    pub scored_sequences: u64,
}

impl Counts {
    /// The count that `per` names.
    pub fn of(self, per: Per) -> u64 {
        match per {
            Per::Token => self.tokens,
            Per::Target => self.targets,
            Per::Sequence => self.sequences,
            Per::ScoredSequence => self.scored_sequences,
        }
    }

    /// One over the count that `per` names, or zero if there is nothing to count.
    pub fn reciprocal(self, per: Per) -> f64 {
        let count = self.of(per);
        if count == 0 { 0.0 } else { 1.0 / count as f64 }
    }
}

/// What a term's total is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Divisor {
    /// A count of the global batch.
    Global(Per),
    /// The sum of this count over all contributions.
    Own(f64),
    /// Nothing: the term is a check. If its total is not zero, the step fails with the term's name as the message.
    Check,
    /// Nothing: the term has a value for each expert, which is how many tokens chose it.
    ExpertLoad {
        /// The part that has the experts.
        part: usize,
        /// Their number.
        experts: usize,
    },
}

/// This rank's contribution to a logged value. Each contribution is reported by one rank only.
#[derive(Clone, Debug)]
pub struct Term {
    /// The name in the log. The main loss is named [`Term::LOSS`].
    pub name: String,
    /// The sum over this rank's tokens: one value, except under [`Divisor::ExpertLoad`].
    pub sum: Tensor<1>,
    /// What the total is divided by.
    pub divisor: Divisor,
}

impl Term {
    /// The name of the main loss.
    pub const LOSS: &str = "loss";
    /// Names that the trainer logs itself.
    pub const RESERVED: [&str; 9] = [
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens",
        "tokens_per_second",
        "model_flops_per_second",
        "val_loss",
        "skipped",
    ];

    /// Reads the checks among `terms`, and fails if any check has failed. A training step instead
    /// reads its checks together with its losses.
    pub fn run_checks(terms: &[Self]) -> Result<()> {
        let checks: Vec<_> = terms
            .iter()
            .filter(|term| term.divisor == Divisor::Check)
            .collect();
        let flags = host::read_all(checks.iter().map(|check| check.sum.clone()).collect())?;

        for (check, flag) in checks.iter().zip(flags) {
            if flag != 0.0 {
                return Err(Error::Model(check.name.clone()));
            }
        }
        Ok(())
    }
}
