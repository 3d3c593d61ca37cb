//! Fills a rank's shards, straight from their source.

use std::collections::BTreeMap;

use ashloom_core::Param;
use ashloom_core::engine::host;
use ashloom_store::{Budget, Checkpoint, Region};
use burn::Tensor;
use burn::tensor::Device;

use super::{LoadRules, UPDATES, WeightReader, Weights, state_name};
use crate::comm::Group;
use crate::device::synchronize;
use crate::{Engine, Result};

impl Engine {
    pub(crate) fn load(&mut self, weights: &Weights, rules: &LoadRules) -> Result<()> {
        let model = self.model.clone();
        let mut reader = WeightReader::open(&model, weights, rules, self.seed)?;
        let filler = Filler { device: self.device(), budget: rules.budget, world: self.mesh.world.clone() };
        for shard in self.shards.values_mut() {
            shard.weight = filler.tensor(&shard.region, |window, out| reader.read(&shard.param, window, out))?;
        }
        match (weights, reader.checkpoint()) {
            (Weights::Resume(_), Some(checkpoint)) => self.load_state(checkpoint, &filler),
            _ => Ok(()),
        }
    }

    fn load_state(&mut self, checkpoint: &mut Checkpoint, filler: &Filler) -> Result<()> {
        let manifest = checkpoint.manifest();
        let updates = manifest.metadata.get(UPDATES).and_then(|updates| serde_json::from_value(updates.clone()).ok());
        let updates: BTreeMap<String, u64> = updates.unwrap_or_default();
        let updates_of = |param: &Param| {
            let specs = self.training[param.index()].as_ref()?.optimizer.state(param);
            let is_stored = specs.iter().all(|spec| {
                let stored = manifest.tensors.get(&state_name(param, spec));
                stored.is_some_and(|stored| stored.shape == spec.shape.clone().unwrap_or_else(|| param.shape()))
            });
            updates.get(param.path()).copied().filter(|_| is_stored)
        };
        self.updates = self.model.params().iter().map(|param| updates_of(param).unwrap_or(0)).collect();
        for shard in self.shards.values_mut().filter(|shard| self.updates[shard.param.index()] > 0) {
            for spec in shard.state_specs() {
                let (name, region) = (state_name(&shard.param, &spec), shard.state_region(&spec));
                shard.state.push(filler.tensor(&region, |window, out| Ok(checkpoint.read(&name, window, out)?))?);
            }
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
    fn tensor(&self, region: &Region, mut read: impl FnMut(&Region, &mut [f32]) -> Result<()>) -> Result<Tensor<1>> {
        let mut read_window = |window: &Region| {
            let mut values = vec![0.0; window.len()];
            self.world.transport().note_progress();
            read(window, &mut values).map(|()| host::flat(values))
        };
        if self.device == Device::flex() {
            return read_window(region);
        }
        // The driver stages a second copy.
        let (mut tensor, len) = (host::zeros(region.len(), &self.device), self.budget.for_copies() as usize / 8);
        for (window, start) in region.windows(len).zip((0..).step_by(len)) {
            tensor = tensor
                .slice_assign(start..start + window.len(), host::send_to(read_window(&window)?, self.device.clone()));
            synchronize(&self.device)?;
        }
        Ok(tensor)
    }
}
