//! Starting and finishing a save, which a thread of each rank carries out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ashloom_store::{Budget, Dtype, Location, Manifest, TensorRecord};
use serde_json::Value;

use super::snapshot::{Held, Snapshot};
use super::writer::Writer;
use super::{LAYOUT, UPDATES, state_name};
use crate::{Engine, Error, Result};

type Commit = Box<dyn FnOnce(Manifest) -> ashloom_store::Result<()> + Send>;

/// Where and how to save. Rank 0's metadata, files and commit are the ones used.
#[must_use]
pub struct Save {
    pub(super) folder: Location,
    pub(super) budget: Budget,
    pub(super) files: BTreeMap<String, Arc<[u8]>>,
    pub(super) commit: Commit,
    metadata: BTreeMap<String, Value>,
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

/// A save under way.
pub(crate) struct Saving {
    writer: Writer,
    snapshot: Arc<Snapshot>,
    budget: Budget,
    pause: Duration,
    copied: u64,
}

impl Saving {
    /// Call before changing any weight or optimizer state.
    pub(crate) fn make_room(&mut self) {
        let started = Instant::now();
        self.copied = self
            .copied
            .max(self.snapshot.wait_until_within(self.budget.for_copies()));
        self.pause += started.elapsed();
    }
}

impl Engine {
    /// Streams the weights and optimizer state into a checkpoint, and waits until it is committed.
    ///
    /// If any rank fails, or holds a value that is not finite, every rank gets an error and nothing is committed.
    pub fn save(&mut self, save: Save) -> Result<SaveReport> {
        self.start_save(save)?;
        self.finish_save()?
            .ok_or_else(|| Error::Misuse("the save vanished".into()))
    }

    /// Starts [`Engine::save`] in the background, of the state as it is now.
    ///
    /// Forward and backward passes go on freely; an update waits only while what is unwritten exceeds the budget.
    /// Dropping the engine before [`Engine::finish_save`] abandons the save.
    pub fn start_save(&mut self, mut save: Save) -> Result<()> {
        if self.saving.is_some() {
            return Err(Error::Misuse(
                "a save is under way; call `finish_save` before starting another".into(),
            ));
        }
        let started = Instant::now();
        save.budget.check_for(&save.folder)?;
        self.mesh.world.exchange("saving", ())?;
        // The thread that writes has another stream.
        crate::device::synchronize(&self.device())?;
        let (budget, snapshot, mut manifest) =
            (save.budget, Arc::new(self.snapshot()), self.manifest()?);
        manifest.metadata = std::mem::take(&mut save.metadata)
            .into_iter()
            .chain(manifest.metadata)
            .collect();
        let writer = Writer::start(save, manifest, snapshot.clone(), self.mesh.saves.clone())?;
        self.saving = Some(Saving {
            writer,
            snapshot,
            budget,
            pause: started.elapsed(),
            copied: 0,
        });
        Ok(())
    }

    /// Whether [`Engine::finish_save`] would have to wait.
    pub fn is_saving(&self) -> bool {
        self.saving
            .as_ref()
            .is_some_and(|saving| !saving.writer.is_finished())
    }

    /// Waits for the save that was started, if any, and gives its result. Ranks may call this at different times.
    pub fn finish_save(&mut self) -> Result<Option<SaveReport>> {
        let Some(Saving {
            writer,
            pause,
            copied,
            ..
        }) = self.saving.take()
        else {
            return Ok(None);
        };
        let started = Instant::now();
        let report = writer.wait()?;
        Ok(Some(SaveReport {
            pause: pause + started.elapsed(),
            peak_memory: report.peak_memory + copied,
            ..report
        }))
    }

    fn snapshot(&self) -> Snapshot {
        let mut tensors = BTreeMap::new();
        for shard in self.shards() {
            let param = shard.param();
            let placement = &self.plan.placements[&param.index()];
            let held = |values, start| Held {
                values,
                start,
                is_trained: self.plan.trains(param.index()),
            };
            tensors.insert(
                param.path().to_owned(),
                held(shard.weight(), placement.stored.window().start),
            );
            for (spec, state) in shard.state() {
                tensors.insert(
                    state_name(param, &spec),
                    held(state, placement.state_region(&spec).window().start),
                );
            }
        }
        Snapshot::new(tensors)
    }

    fn manifest(&self) -> Result<Manifest> {
        let (mut manifest, mut updates) = (Manifest::default(), serde_json::Map::new());
        for (param, rules) in self
            .model()
            .params()
            .iter()
            .zip(self.layout().split_rules(self.model())?)
        {
            let (like_param, count) = (
                TensorRecord::new(Dtype::F32, param.shape(), rules.per_value),
                self.optimizer.updates(param.index()),
            );
            if let Some(training) = self.plan.training[param.index()]
                .as_ref()
                .filter(|_| count > 0)
            {
                updates.insert(param.path().to_owned(), count.into());
                for spec in training.optimizer.state(param) {
                    let whole = spec
                        .shape
                        .clone()
                        .map(|shape| TensorRecord::new(Dtype::F32, shape, rules.whole));
                    manifest.tensors.insert(
                        state_name(param, &spec),
                        whole.unwrap_or_else(|| like_param.clone()),
                    );
                }
            }
            manifest.tensors.insert(param.path().to_owned(), like_param);
        }
        manifest.metadata.extend([
            (UPDATES.to_owned(), updates.into()),
            (LAYOUT.to_owned(), self.layout().to_string().into()),
        ]);
        Ok(manifest)
    }
}
