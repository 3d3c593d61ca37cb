//! Fills a rank's shards, straight from their source.

use std::collections::BTreeMap;

use ashloom_core::Param;
use ashloom_core::engine::host;
use ashloom_store::Checkpoint;

use super::{LoadRules, UPDATES, WeightReader, Weights, state_name};
use crate::{Engine, Result};

impl Engine {
    pub(crate) fn load(&mut self, weights: &Weights, rules: &LoadRules) -> Result<()> {
        let model = self.model.clone();
        let mut reader = WeightReader::open(&model, weights, rules, self.seed)?;
        for shard in self.shards.values_mut() {
            let mut values = vec![0.0; shard.region.len()];
            reader.read(&shard.param, &shard.region, &mut values)?;
            shard.weight = host::flat(values);
        }
        match (weights, reader.checkpoint()) {
            (Weights::Resume(_), Some(checkpoint)) => self.load_state(checkpoint),
            _ => Ok(()),
        }
    }

    fn load_state(&mut self, checkpoint: &mut Checkpoint) -> Result<()> {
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
                let region = shard.state_region(&spec);
                let mut values = vec![0.0; region.len()];
                checkpoint.read(&state_name(&shard.param, &spec), &region, &mut values)?;
                shard.state.push(host::flat(values));
            }
        }
        Ok(())
    }
}
