//! Fills a rank's shards, straight from their source.

use std::collections::BTreeMap;

use ashloom_core::Param;
use ashloom_core::host;
use ashloom_store::{Budget, Checkpoint, Region};
use burn::Tensor;
use burn::tensor::Device;

use super::{LoadRules, UPDATES, WeightReader, Weights, state_name};
use crate::comm::Group;
use crate::device::synchronize;
use crate::{Engine, Result};

impl Engine {
    pub(crate) fn load(&self, weights: &Weights, rules: &LoadRules) -> Result<()> {
        let mut reader = WeightReader::open(&self.plan.model, weights, rules, self.plan.seed)?;
        let filler = Filler {
            device: self.device(),
            budget: rules.budget,
            world: self.mesh.world.clone(),
        };
        for (&param, placement) in &self.plan.placements {
            let read =
                |window: &Region, out: &mut [f32]| reader.read(self.plan.param(param), window, out);
            self.weights
                .set_stored(param, filler.tensor(&placement.stored, read)?);
        }
        match (weights, reader.checkpoint()) {
            (Weights::Resume(_), Some(checkpoint)) => self.load_state(checkpoint, &filler),
            _ => Ok(()),
        }
    }

    fn load_state(&self, checkpoint: &mut Checkpoint, filler: &Filler) -> Result<()> {
        let manifest = checkpoint.manifest();
        let updates = manifest
            .metadata
            .get(UPDATES)
            .and_then(|updates| serde_json::from_value(updates.clone()).ok());
        let updates: BTreeMap<String, u64> = updates.unwrap_or_default();
        let updates_of = |param: &Param| {
            let specs = self.plan.training[param.index()]
                .as_ref()?
                .optimizer
                .state(param);
            let is_stored = specs.iter().all(|spec| {
                let stored = manifest.tensors.get(&state_name(param, spec));
                stored.is_some_and(|stored| {
                    stored.shape == spec.shape.clone().unwrap_or_else(|| param.shape())
                })
            });
            updates.get(param.path()).copied().filter(|_| is_stored)
        };
        let counts: Vec<_> = self.plan.model.params().iter().map(updates_of).collect();
        for (param, count) in self.plan.model.params().iter().zip(counts) {
            let Some(count) = count.filter(|&count| count > 0) else {
                continue;
            };
            self.optimizer.set_updates(param.index(), count);
            let Some(placement) = self.plan.placements.get(&param.index()) else {
                continue;
            };
            let mut tensors = Vec::new();
            for spec in self.plan.state_specs(param.index()) {
                let name = state_name(param, &spec);
                let read =
                    |window: &Region, out: &mut [f32]| Ok(checkpoint.read(&name, window, out)?);
                tensors.push(filler.tensor(&placement.state_region(&spec), read)?);
            }
            self.optimizer.set_tensors(param.index(), tensors);
        }
        Ok(())
    }
}

struct Filler {
    device: Device,
    budget: Budget,
    world: Group,
}

impl Filler {
    /// The values of `region`. On the CPU they are read in place, and for a GPU a window at a time.
    fn tensor(
        &self,
        region: &Region,
        mut read: impl FnMut(&Region, &mut [f32]) -> Result<()>,
    ) -> Result<Tensor<1>> {
        let mut read_window = |window: &Region| {
            let mut values = vec![0.0; window.len()];
            self.world.transport().note_progress();
            read(window, &mut values).map(|()| host::flat(values))
        };
        if self.device == Device::flex() {
            return read_window(region);
        }
        // The driver stages a second copy.
        let (mut tensor, len) = (
            host::zeros(region.len(), &self.device),
            self.budget.for_copies() as usize / 8,
        );
        for (window, start) in region.windows(len).zip((0..).step_by(len)) {
            tensor = tensor.slice_assign(
                start..start + window.len(),
                host::send_to(read_window(&window)?, self.device.clone()),
            );
            synchronize(&self.device)?;
        }
        Ok(tensor)
    }
}
