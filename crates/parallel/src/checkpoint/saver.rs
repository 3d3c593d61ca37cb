//! Starts and finishes saves, of which at most one is under way.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ashloom_store::{Budget, Dtype, Manifest, TensorRecord};

use super::names::{LAYOUT, UPDATES, first_value_name, state_name};
use super::save::{Save, SaveReport};
use super::snapshot::{Held, Snapshot};
use super::writer::Writer;
use crate::device::synchronize;
use crate::error::{Error, Result};
use crate::hooks::{Hooks, phase};
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::state::Stores;

pub(crate) struct Saver {
    hooks: Hooks,
    under_way: Option<UnderWay>,
}

struct UnderWay {
    writer: Writer,
    snapshot: Arc<Snapshot>,
    budget: Budget,
    /// For how long it has kept this rank from training so far.
    pause: Duration,
    /// The most bytes that updates have had to copy, because they were still to be written.
    copied: u64,
}

impl Saver {
    pub(crate) fn new(hooks: Hooks) -> Self {
        Self {
            hooks,
            under_way: None,
        }
    }

    /// Takes a snapshot, and starts the thread that writes it. Collective.
    pub(crate) fn start(
        &mut self,
        mut save: Save,
        plan: &Plan,
        mesh: &Mesh,
        stores: &Stores,
    ) -> Result<()> {
        if self.under_way.is_some() {
            return Err(Error::Misuse(
                "a save is under way; call `finish_save` before starting another".into(),
            ));
        }
        let started = Instant::now();
        let budget = save.budget;
        budget.check_for(&save.folder)?;

        let (snapshot, mut manifest) = phase!(self.hooks, "save_snapshot", {
            mesh.world.exchange("saving", ())?;
            // The thread that writes has another stream, which would not wait for this one's kernels.
            synchronize(mesh.world.device())?;
            Ok((Arc::new(snapshot(plan, stores)), manifest(plan, stores)?))
        })?;
        for (key, value) in mem::take(&mut save.metadata) {
            manifest.metadata.entry(key).or_insert(value);
        }

        let hooks = self.hooks.in_background();
        let writer = Writer::start(save, manifest, snapshot.clone(), mesh.saves.clone(), hooks)?;
        self.under_way = Some(UnderWay {
            writer,
            snapshot,
            budget,
            pause: started.elapsed(),
            copied: 0,
        });
        Ok(())
    }

    /// Waits until an update would copy no more unwritten tensors than the budget allows. Call it
    /// before changing any weight or optimizer state.
    pub(crate) fn make_room(&mut self) -> Result<()> {
        let Some(save) = &mut self.under_way else {
            return Ok(());
        };
        phase!(self.hooks, "save_make_room", {
            let started = Instant::now();
            let to_copy = save.snapshot.wait_until_within(save.budget.for_copies());
            save.copied = save.copied.max(to_copy);
            save.pause += started.elapsed();
            Ok(())
        })
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.under_way
            .as_ref()
            .is_some_and(|save| !save.writer.is_finished())
    }

    /// Waits for the save under way, if there is one.
    pub(crate) fn finish(&mut self) -> Result<Option<SaveReport>> {
        let Some(save) = self.under_way.take() else {
            return Ok(None);
        };
        let started = Instant::now();
        let mut report = phase!(self.hooks, "save_wait", save.writer.wait())?;
        report.pause = save.pause + started.elapsed();
        report.peak_memory += save.copied;
        Ok(Some(report))
    }
}

/// This rank's tensors as they are now, by their names in a checkpoint.
fn snapshot(plan: &Plan, stores: &Stores) -> Snapshot {
    let mut tensors = BTreeMap::new();
    for (&index, placement) in &plan.placements {
        let param = plan.param(index);
        if plan.is_in_base(index) {
            continue;
        }
        if let Some(first) = &stores.first_weights
            && first.changed.contains(&index)
        {
            let first_value = Held {
                values: first.store.stored(index),
                start: placement.stored.window().start,
                is_trained: false,
            };
            tensors.insert(first_value_name(param), first_value);
        }

        let is_trained = plan.trains(index);
        let weight = Held {
            values: stores.weights.stored(index),
            start: placement.stored.window().start,
            is_trained,
        };
        tensors.insert(param.path().to_owned(), weight);

        for (spec, values) in plan
            .state_specs(index)
            .iter()
            .zip(stores.optimizer.tensors(index))
        {
            let start = placement.state_region(spec).window().start;
            tensors.insert(
                state_name(param, spec),
                Held {
                    values,
                    start,
                    is_trained,
                },
            );
        }
    }
    Snapshot::new(tensors)
}

/// Every tensor of the whole model, with the rule by which ranks divide its writing.
fn manifest(plan: &Plan, stores: &Stores) -> Result<Manifest> {
    let mut manifest = Manifest::default();
    manifest.base = plan.base.as_ref().map(|base| base.record.clone());
    let mut updates_by_path = serde_json::Map::new();
    for (param, rules) in plan
        .model
        .params()
        .iter()
        .zip(plan.layout.split_rules(&plan.model)?)
    {
        if plan.is_in_base(param.index()) {
            continue;
        }
        let like_weight = TensorRecord::new(Dtype::F32, param.shape(), rules.per_value);
        if stores
            .first_weights
            .as_ref()
            .is_some_and(|first| first.changed.contains(&param.index()))
        {
            manifest
                .tensors
                .insert(first_value_name(param), like_weight.clone());
        }

        // There is no optimizer state before the first update.
        let updates = stores.optimizer.updates(param.index());
        if updates > 0 {
            updates_by_path.insert(param.path().to_owned(), updates.into());
            for spec in plan.state_specs(param.index()) {
                let record = match &spec.shape {
                    Some(shape) => TensorRecord::new(Dtype::F32, shape.clone(), rules.whole),
                    None => like_weight.clone(),
                };
                manifest.tensors.insert(state_name(param, &spec), record);
            }
        }
        manifest
            .tensors
            .insert(param.path().to_owned(), like_weight);
    }
    manifest
        .metadata
        .insert(UPDATES.to_owned(), updates_by_path.into());
    manifest
        .metadata
        .insert(LAYOUT.to_owned(), plan.layout.to_string().into());
    Ok(manifest)
}
