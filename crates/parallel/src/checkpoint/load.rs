//! Fills a rank's shards, straight from their source.

use std::collections::BTreeMap;

use ashloom_core::engine::{Cpu, host};
use ashloom_core::{Model, Param};

use super::source::{Source, any_matches};
use super::{LoadRules, UPDATES, Weights, state_name};
use crate::{Engine, Error, Result, Shard};

impl Engine {
    pub(crate) fn load(&mut self, weights: &Weights, rules: &LoadRules) -> Result<()> {
        let mut source = weights.open(&self.model, rules)?;
        for shard in self.shards.values_mut() {
            let values = match source.as_mut().filter(|_| !any_matches(&rules.initialize, shard.param.path())) {
                Some(source) => {
                    let values = source.read_param(&shard.param, &shard.region)?;
                    check_copies(source, &self.model, shard, &values, rules).map(|()| values)?
                }
                None => {
                    let (value, index) = (shard.param.initial_values(self.seed), shard.indices());
                    Cpu::best().tabulate(shard.region.len(), |at| value(index(at)))
                }
            };
            shard.weight = host::flat(values);
        }
        match (weights, &mut source) {
            (Weights::Resume(_), Some(source)) => self.load_state(source),
            _ => Ok(()),
        }
    }

    fn load_state(&mut self, source: &mut Source) -> Result<()> {
        let Source::Checkpoint(checkpoint) = &*source else { return Ok(()) };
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
            let read = |spec| source.read(&state_name(&shard.param, spec), &shard.state_region(spec)).map(host::flat);
            shard.state = shard.state_specs().iter().map(read).collect::<Result<_>>()?;
        }
        Ok(())
    }
}

/// A file may hold a tied weight twice. If the two differ, tying them would silently change the model.
fn check_copies(source: &mut Source, model: &Model, shard: &Shard, values: &[f32], rules: &LoadRules) -> Result<()> {
    const WINDOW: usize = 64 << 10;
    for (copy, path) in model.published_forms().copies.iter().filter(|(_, path)| path == shard.param.path()) {
        let is_own_param = model.params().iter().any(|param| param.path() == copy);
        if is_own_param || any_matches(&rules.ignore, copy) || !source.shapes().contains_key(copy.as_str()) {
            continue;
        }
        for (start, values) in (0..).step_by(WINDOW).zip(values.chunks(WINDOW)) {
            if source.read(copy, &shard.region.narrow(start..start + values.len()))? != values {
                return Err(Error::Weights(format!(
                    "`{copy}` differs from `{path}` in {}, though the configuration ties them; \
                     untie them, or skip the first with load.ignore",
                    source.folder().display()
                )));
            }
        }
    }
    Ok(())
}
