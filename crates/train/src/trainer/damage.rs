//! How a rank tells the others that it has met a damaged file.
//!
//! Each rank reads only its own shards of a checkpoint, so often a single rank finds the damage.
//! An ordinary error would end the job. Damage is exchanged instead, so that all ranks can fall
//! back to an older checkpoint together.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A damaged file that some rank met before the first step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Damage {
    pub file: PathBuf,
    pub message: String,
}

/// The result of work that reads a checkpoint. All ranks have the same variant.
pub(super) enum Outcome<T> {
    Done(T),
    Damaged(Damage),
}

impl Damage {
    /// The damage that caused `error`, if damage is the cause.
    fn behind(error: &Error) -> Option<Self> {
        let file = error.damaged_file()?;
        Some(Self {
            file: file.into(),
            message: error.to_string(),
        })
    }

    /// Returns this rank's `result`, unless any rank found damage.
    ///
    /// `all_gather` sends this rank's finding, and returns the findings of all ranks.
    pub(super) fn share<T>(
        result: Result<T>,
        all_gather: impl FnOnce(Option<Self>) -> Result<Vec<Option<Self>>>,
    ) -> Result<Outcome<T>> {
        let own_damage = result.as_ref().err().and_then(Self::behind);
        if result.is_err() && own_damage.is_none() {
            // Any other error ends the job, so the ranks have nothing to agree on.
            return result.map(Outcome::Done);
        }

        let findings = all_gather(own_damage)?;
        match findings.into_iter().flatten().next() {
            Some(damage) => Ok(Outcome::Damaged(damage)),
            None => result.map(Outcome::Done),
        }
    }
}
