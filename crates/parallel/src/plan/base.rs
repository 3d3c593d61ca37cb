//! The weights that a run of adapters does not save.

use std::collections::BTreeSet;

use ashloom_store::Base;

/// The frozen weights that an engine's checkpoints leave out, and the model that has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseLink {
    /// What a manifest records.
    pub record: Base,
    /// The indices of the parameters.
    pub params: BTreeSet<usize>,
}
