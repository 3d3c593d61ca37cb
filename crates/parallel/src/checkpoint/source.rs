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
    /// A PEFT folder. It has no base of its own, so it goes into [`Weights::OnBase`].
    Adapter(Location),
    /// Adapters, with the weights of the model that they adapt.
    OnBase {
        /// A PEFT folder or a checkpoint.
        own: Box<Weights>,
        /// All weights that `own` lacks.
        base: Box<Weights>,
    },
}

impl Weights {
    /// These weights without any base.
    #[doc(hidden)]
    pub fn own(&self) -> &Self {
        match self {
            Self::OnBase { own, .. } => own,
            _ => self,
        }
    }

    /// The base of these weights, if they have one.
    #[doc(hidden)]
    pub fn base(&self) -> Option<&Self> {
        match self {
            Self::OnBase { base, .. } => Some(base),
            _ => None,
        }
    }

    /// These weights on `base`, if one is given.
    #[doc(hidden)]
    #[must_use]
    pub fn on(self, base: Option<Self>) -> Self {
        match base {
            Some(base) => Self::OnBase {
                own: Box::new(self),
                base: Box::new(base),
            },
            None => self,
        }
    }

    /// The folder of these weights without any base; `None` for fresh ones.
    #[doc(hidden)]
    pub fn folder(&self) -> Option<&Location> {
        match self {
            Self::Fresh => None,
            Self::Published(folder)
            | Self::Checkpoint(folder)
            | Self::Resume(folder)
            | Self::Adapter(folder) => Some(folder),
            Self::OnBase { own, .. } => own.folder(),
        }
    }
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
