//! An engine's tensors in a checkpoint. No tensor travels between ranks to be saved or loaded.

mod load;
mod reader;
mod rules;
mod save;
mod snapshot;
mod writer;

use ashloom_core::{Param, Pattern, StateSpec};
use ashloom_store::{Budget, Location};
pub use reader::WeightReader;
pub use rules::SplitRules;
pub(crate) use save::Saving;
pub use save::{Save, SaveReport};

/// The key of the manifest's metadata that describes the layout which wrote it.
pub const LAYOUT: &str = "layout";

/// The manifest's record of how many updates each parameter's optimizer has made.
const UPDATES: &str = "optimizer_updates";
const STATE_PREFIX: &str = "optimizer/";

fn state_name(param: &Param, spec: &StateSpec) -> String {
    format!("{STATE_PREFIX}{}/{}", param.path(), spec.name)
}

/// The path of the parameter that a checkpoint's tensor is optimizer state of; `None` for a weight.
pub fn param_of_state(tensor: &str) -> Option<&str> {
    Some(tensor.strip_prefix(STATE_PREFIX)?.split_once('/')?.0)
}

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
    /// The memory that reading may use.
    pub budget: Budget,
}
