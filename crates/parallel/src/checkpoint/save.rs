//! A request to save, and its result.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ashloom_store::{Budget, Location, Manifest};
use serde_json::Value;

type Commit = Box<dyn FnOnce(Manifest) -> ashloom_store::Result<()> + Send>;

/// Where and how to save. Rank 0's metadata, files and commit are the ones used.
#[must_use]
pub struct Save {
    pub(super) folder: Location,
    pub(super) budget: Budget,
    pub(super) files: BTreeMap<String, Arc<[u8]>>,
    pub(super) commit: Commit,
    pub(super) metadata: BTreeMap<String, Value>,
}

impl Save {
    /// A save into `folder`, which must not hold a checkpoint, with the default budget.
    pub fn new(folder: impl Into<Location>) -> Self {
        let folder = folder.into();
        let target = folder.clone();
        let commit = Box::new(move |manifest: Manifest| manifest.commit(&target));
        Self {
            folder,
            budget: Budget::default(),
            files: BTreeMap::new(),
            commit,
            metadata: BTreeMap::new(),
        }
    }

    /// The memory that each rank may use for it.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget, ..self }
    }

    /// Adds entries to the manifest's metadata.
    pub fn metadata(mut self, entries: impl IntoIterator<Item = (String, Value)>) -> Self {
        self.metadata.extend(entries);
        self
    }

    /// Adds small files, by name.
    pub fn files(mut self, files: impl IntoIterator<Item = (String, Arc<[u8]>)>) -> Self {
        self.files.extend(files);
        self
    }

    /// Replaces the last step, [`Manifest::commit`], which runs once every rank's files are durable.
    #[doc(hidden)]
    pub fn commit_with(
        self,
        commit: impl FnOnce(Manifest) -> ashloom_store::Result<()> + Send + 'static,
    ) -> Self {
        Self {
            commit: Box::new(commit),
            ..self
        }
    }
}

/// A finished save, as one rank saw it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SaveReport {
    /// The bytes of all ranks' tensor files.
    pub bytes: u64,
    /// From its start to its commit.
    pub duration: Duration,
    /// How long it kept this rank from training.
    pub pause: Duration,
    /// This rank's buffers, and its copies of tensors that were updated before they were written, in bytes.
    pub peak_memory: u64,
}
