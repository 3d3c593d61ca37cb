//! The versions of the rules by which files become tokens.
//!
//! A run records its version and keeps it, so that a resume sees the samples that the run began
//! with, even where a later release would read the same files differently.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Reading {
    /// The rules of runs whose checkpoints state no version:
    ///
    /// - Any file that is not JSON Lines, Parquet or a `.bin` is plain text, whatever it holds.
    /// - A bare `.bin` has 16-bit ids.
    /// - Messages and tools reach the default chat template as they are stored, and every message
    ///   of the assistant is an answer.
    /// - A `tokenizer.json` is used as it is, whatever the settings beside it say.
    #[serde(rename = "1")]
    First,
    #[default]
    #[serde(rename = "2")]
    Current,
}

impl Reading {
    pub(crate) fn first() -> Self {
        Self::First
    }
}
