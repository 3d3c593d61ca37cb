//! What is known of the embedding, a block or the head, apart from its code.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::fmt;

use crate::factors::Adapter;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PartKind {
    Embed,
    Block,
    /// With the type that implements it.
    Head(TypeId),
}

/// The embedding, one block or the head.
pub struct Part {
    pub(crate) kind: PartKind,
    /// The part's place in the model. The embedding is part 0.
    pub(crate) index: usize,
    pub(crate) params: Vec<usize>,
    /// The adapter of each weight that has one, by the weight's index.
    pub(crate) adapters: BTreeMap<usize, Adapter>,
    pub(crate) is_tokenwise: bool,
    /// The name of the type that implements the part.
    pub(crate) type_name: &'static str,
    /// How many parts of the whole model have experts. A router's losses are averaged over them.
    pub(crate) sparse_parts: usize,
}

impl Part {
    /// The indices of the parameters that the part declared, ascending.
    pub fn params(&self) -> &[usize] {
        &self.params
    }

    /// Whether tokens meet only in the layers that know how positions are divided.
    pub fn is_tokenwise(&self) -> bool {
        self.is_tokenwise
    }

    /// Whether the part's code is Ashloom's own. Such a part is spared some tests at run time, and the
    /// planner knows what it keeps for the backward pass.
    pub fn is_built_in(&self) -> bool {
        ["ashloom_core::", "ashloom_models::"]
            .iter()
            .any(|prefix| self.type_name.starts_with(prefix))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.kind {
            PartKind::Embed => f.write_str("the embedding"),
            PartKind::Block => write!(f, "block {}", self.index - 1),
            PartKind::Head(_) => f.write_str("the head"),
        }
    }
}
