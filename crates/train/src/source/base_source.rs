//! What a source knows of the base of its adapters. `base.rs` checks it.

use std::sync::Arc;

use ashloom_core::Model;

#[derive(Clone)]
pub(crate) struct BaseSource {
    /// A name that means the same from any working directory.
    pub name: String,
    /// What a checkpoint expects of it. A PEFT folder expects nothing.
    pub expected: Option<Expected>,
}

#[derive(Clone)]
pub(crate) struct Expected {
    pub digest: String,
    /// The model as it was saved, before any settings were overridden.
    pub model: Arc<Model>,
}
