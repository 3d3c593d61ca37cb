//! Where an engine's first weights come from, and how they are read.

use ashloom_core::Pattern;
use ashloom_store::{Budget, Location};

/// Where an engine's first weights come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// Each parameter's initializer and the seed.
    Fresh,
    /// A Hugging Face folder.
    Published(Location),
    /// A checkpoint's weights.
    Checkpoint(Location),
    /// A checkpoint's weights and optimizer state. State that it lacks starts anew.
    Resume(Location),
}

/// How stored weights are read. Unless a pattern excuses it, a missing or unknown tensor is an error.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadRules {
    /// Parameters that get fresh values instead of stored ones.
    pub initialize: Vec<Pattern>,
    /// Stored tensors that the model need not have.
    pub ignore: Vec<Pattern>,
    /// Whether the model may have more token ids than the stored tables. Each new row is then the mean
    /// of the stored rows.
    #[doc(alias = "resize_token_embeddings")]
    pub grow_vocabulary: bool,
    /// Whether to read a checkpoint's moving average of each weight that has one. A resume never does.
    pub ema: bool,
    /// The memory that reading may use.
    pub budget: Budget,
}
