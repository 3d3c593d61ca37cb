//! What a step reports.

use std::collections::BTreeMap;

/// The loss and the model's named terms over a global batch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Losses {
    /// The mean loss, without auxiliary terms; zero if every target is masked.
    pub loss: f64,
    /// What `loss` is a mean over: the unmasked targets, or the sequences with any if the loss is per sequence.
    pub count: u64,
    /// The number of unmasked targets.
    pub targets: u64,
    /// The number of input tokens.
    pub tokens: u64,
    /// Auxiliary loss terms, unweighted, and metrics.
    pub terms: BTreeMap<String, f64>,
    /// For each block with experts, by its number, how many tokens chose each expert. Padding is
    /// not counted.
    pub expert_load: BTreeMap<usize, Vec<u64>>,
}

impl Losses {
    /// Adds the metrics that sum up [`Losses::expert_load`], each over all blocks.
    pub(super) fn add_load_metrics(&mut self) {
        let mut relative_loads = Vec::new();
        for load in self.expert_load.values() {
            let mean = load.iter().sum::<u64>() as f64 / load.len() as f64;
            if mean > 0.0 {
                relative_loads.extend(load.iter().map(|&tokens| tokens as f64 / mean));
            }
        }
        if relative_loads.is_empty() {
            return;
        }

        let loads = || relative_loads.iter().copied();
        let metrics = [
            ("expert_load_max", loads().fold(0.0, f64::max)),
            ("expert_load_min", loads().fold(f64::INFINITY, f64::min)),
            (
                "experts_unused",
                loads().filter(|&load| load == 0.0).count() as f64,
            ),
        ];
        self.terms
            .extend(metrics.map(|(name, value)| (name.to_owned(), value)));
    }
}
