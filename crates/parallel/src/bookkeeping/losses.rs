//! What a step reports.

use std::collections::BTreeMap;

/// The loss and the model's named terms over a global batch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Losses {
    /// The mean loss of the unmasked targets, without auxiliary terms; zero if there are none.
    pub loss: f64,
    /// The number of unmasked targets.
    pub targets: u64,
    /// The number of input tokens.
    pub tokens: u64,
    /// Auxiliary loss terms, unweighted, and metrics.
    pub terms: BTreeMap<String, f64>,
}
