//! An engine's tensors in a checkpoint. No tensor travels between ranks to be saved or loaded.

mod load;
mod save;
mod source;

use std::path::PathBuf;

use ashloom_core::{Param, Pattern, StateSpec};
use ashloom_store::Budget;

/// The manifest's record of how many updates each parameter's optimizer has made.
const UPDATES: &str = "optimizer_updates";
const STATE_PREFIX: &str = "optimizer/";

fn state_name(param: &Param, spec: &StateSpec) -> String {
    format!("{STATE_PREFIX}{}/{}", param.path(), spec.name)
}

/// Where an engine's first weights come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// Each parameter's initializer and the seed.
    Fresh,
    /// A Hugging Face folder.
    Published(PathBuf),
    /// A checkpoint's weights.
    Checkpoint(PathBuf),
    /// A checkpoint's weights and optimizer state. State that it lacks starts anew.
    Resume(PathBuf),
}

/// How stored weights are read. Unless a pattern excuses it, a missing or unknown tensor is an error.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadRules {
    /// Parameters that get fresh values instead of stored ones.
    pub initialize: Vec<Pattern>,
    /// Stored tensors that the model need not have.
    pub ignore: Vec<Pattern>,
    /// The memory that reading may use.
    pub budget: Budget,
}
