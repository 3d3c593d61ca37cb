//! Weights from any source, matched to a model's parameters.
//!
//! A parameter's values come from one stored tensor, or from its initializer if there is no source or
//! the rules say so. Opening checks that each parameter has a tensor and each tensor a purpose.

use std::collections::BTreeMap;

use ashloom_core::engine::Cpu;
use ashloom_core::{Model, Param};
use ashloom_store::{Checkpoint, Dtype, Region};

use super::grow::GrownTable;
use super::source::{LoadRules, Weights};
use super::stored::{Matched, Store, any_matches};
use crate::error::{Error, Result};

/// Reads any region of any of a model's parameters, without an engine.
pub struct WeightReader<'a> {
    rules: &'a LoadRules,
    seed: u64,
    /// `None` for fresh weights.
    store: Option<Store>,
    matched: Matched,
    /// The tables that are larger in the model than in the store, by their paths.
    grown: BTreeMap<String, GrownTable>,
}

impl<'a> WeightReader<'a> {
    /// Checks the stored names and shapes against the model, reading no values. `seed` draws any fresh
    /// ones.
    pub fn open(
        model: &'a Model,
        weights: &Weights,
        rules: &'a LoadRules,
        seed: u64,
    ) -> Result<Self> {
        let store = Store::open(model, weights, rules)?;
        let matched = match &store {
            Some(store) => store.match_to(model, rules)?,
            None => Matched::default(),
        };
        let reader = Self {
            rules,
            seed,
            store,
            matched,
            grown: BTreeMap::new(),
        };

        // A type that cannot be read is refused now, not in the middle of loading.
        for param in model.params() {
            reader.dtype(param)?;
        }
        Ok(reader)
    }

    /// How `param` is stored.
    pub fn dtype(&self, param: &Param) -> Result<Dtype> {
        match &self.store {
            Some(store) if !any_matches(&self.rules.initialize, param.path()) => store.dtype(param),
            _ => Ok(Dtype::F32),
        }
    }

    /// Fills `out` with a region of `param`.
    pub fn read(&mut self, param: &Param, region: &Region, out: &mut [f32]) -> Result<()> {
        let store = match &mut self.store {
            Some(store) if !any_matches(&self.rules.initialize, param.path()) => store,
            _ => return initialize(param, self.seed, region, out),
        };
        if let Some(&stored_rows) = self.matched.stored_rows.get(param.path()) {
            let table = self
                .grown
                .entry(param.path().to_owned())
                .or_insert_with(|| GrownTable::new(stored_rows));
            return table.read(&param.shape(), region, out, |region, out| {
                store.read_param(param, region, out)
            });
        }
        store.read_param(param, region, out)?;

        // A file may hold a tied weight twice. If the two differ, tying them would silently change
        // the model.
        for copy in self.matched.copies.get(param.path()).into_iter().flatten() {
            if !store.holds(copy, region, out)? {
                return Err(Error::Weights(format!(
                    "`{copy}` differs from `{}` in {}, though the configuration ties them; \
                     untie them, or skip the first with load.ignore",
                    param.path(),
                    store.folder()
                )));
            }
        }
        Ok(())
    }

    /// The checkpoint, if the weights come from one.
    pub fn checkpoint(&mut self) -> Option<&mut Checkpoint> {
        match &mut self.store {
            Some(Store::Checkpoint { checkpoint, .. }) => Some(checkpoint),
            _ => None,
        }
    }
}

/// A fresh value depends only on its index in the whole parameter, so every layout draws the same.
fn initialize(param: &Param, seed: u64, region: &Region, out: &mut [f32]) -> Result<()> {
    let shape = param.shape();
    region.check(param.path(), &shape, out.len())?;
    let value_at = param.initial_values(seed);
    let index_of = region.indices_in(&shape);
    Cpu::best().tabulate(out, |at| value_at(index_of(at)));
    Ok(())
}
