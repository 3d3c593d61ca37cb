//! What is asked of the Hub, and what comes back.

use std::path::PathBuf;

use super::name::HubName;

/// Which of a repository's files to download.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    /// Only `config.json`.
    Config,
    /// Only the tokenizer's files.
    Tokenizer,
    /// A model's files without its weights.
    AllButWeights,
    /// The configuration, the tokenizer, the generation settings and the weights.
    Model,
    /// A PEFT adapter's configuration and weights, and any tokenizer.
    Adapter,
}

/// The files of one commit, in the cache.
pub(crate) struct Snapshot {
    pub folder: PathBuf,
    /// The repository's name, with the commit as its revision.
    pub pinned: HubName,
}
