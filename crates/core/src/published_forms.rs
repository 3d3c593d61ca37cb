//! The ways in which published files name a model's tensors.

use crate::{Param, Pattern};

/// How published weights may differ from the parameters' paths.
#[derive(Clone, Debug, Default)]
pub struct PublishedForms {
    /// A prefix of paths that some files leave out.
    pub optional_prefix: Option<String>,
    /// Tensors that some files hold and that are not weights.
    pub buffers: Vec<Pattern>,
    /// Tensors that some files hold as a copy of a parameter, each with that parameter's path.
    pub copies: Vec<(String, String)>,
    /// Pieces of paths, each with its spelling in files that have a tensor for each expert.
    pub spellings: Vec<(String, String)>,
    /// Starts of paths, each with what some files have in its place.
    pub prefixes: Vec<(String, String)>,
    /// Whether other programs read the experts only stacked.
    pub are_experts_stacked: bool,
}

impl PublishedForms {
    /// A tensor's `name`, with any other prefix turned into the model's own.
    pub fn with_own_prefix(&self, name: &str) -> String {
        for (ours, theirs) in &self.prefixes {
            if let Some(rest) = name.strip_prefix(theirs) {
                return format!("{ours}{rest}");
            }
        }
        name.to_owned()
    }

    /// `name` as files with a tensor for each expert spell it.
    pub fn respelled(&self, name: &str) -> String {
        let mut name = name.to_owned();
        for (ours, theirs) in &self.spellings {
            name = name.replace(ours, theirs);
        }
        name
    }

    /// The name of one expert's matrix or bias of `param`, in files with a tensor for each expert:
    /// `experts.up_proj` becomes `experts.7.up_proj.weight`.
    pub fn name_of_expert(&self, param: &Param, expert: usize) -> String {
        let (path, tensor) = match param.path().strip_suffix("_bias") {
            Some(path) if !param.is_multiplied() => (path, "bias"),
            _ => (param.path(), "weight"),
        };
        let name = match path.rsplit_once('.') {
            Some((scope, layer)) => format!("{scope}.{expert}.{layer}.{tensor}"),
            None => format!("{expert}.{path}.{tensor}"),
        };
        self.respelled(&name)
    }
}
