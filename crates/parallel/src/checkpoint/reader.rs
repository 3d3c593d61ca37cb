//! Weights from any source, matched to a model's parameters.
//!
//! A parameter's values come from one stored tensor, or from its initializer if there is no source or
//! the rules say so. Opening checks that each parameter has a tensor and each tensor a purpose.
//!
//! Adapters on a base are two stores, and a parameter comes from the first that has it. A model's adapters
//! are fresh if its one store has none.

use std::collections::BTreeMap;

use ashloom_core::engine::Cpu;
use ashloom_core::{Model, Param};
use ashloom_store::{Checkpoint, Dtype, Region};

use super::grow::GrownTable;
use super::source::{LoadRules, Weights};
use super::stored::{Matched, Store, any_matches, check_patterns};
use crate::error::{Error, Result};

const OWN: usize = 0;
const BASE: usize = 1;

/// Reads any region of any of a model's parameters, without an engine.
pub struct WeightReader {
    seed: u64,
    /// None for fresh weights, and two for adapters on a base.
    stores: Vec<MatchedStore>,
    /// Which of them has each parameter; `None` for a fresh one.
    store_of: Vec<Option<usize>>,
    /// The tables that are larger in the model than in their store, by their paths.
    grown: BTreeMap<String, GrownTable>,
}

struct MatchedStore {
    store: Store,
    matched: Matched,
}

impl WeightReader {
    /// Checks the stored names and shapes against the model, reading no values. `seed` draws any fresh
    /// ones.
    pub fn open(model: &Model, weights: &Weights, rules: &LoadRules, seed: u64) -> Result<Self> {
        let mut reader = Self {
            seed,
            stores: Vec::new(),
            store_of: vec![None; model.params().len()],
            grown: BTreeMap::new(),
        };
        let Some(own) = Store::open(model, weights.own(), rules)? else {
            return Ok(reader);
        };
        let mut stores = vec![own];
        if let Some(base) = weights.base() {
            let rules_of_base = LoadRules {
                ema: false,
                ..rules.clone()
            };
            stores.extend(Store::open(model, base, &rules_of_base)?);
        }
        check_patterns(
            "initialize",
            &rules.initialize,
            model.params().iter().map(Param::path),
        )?;
        check_patterns(
            "ignore",
            &rules.ignore,
            stores.iter().flat_map(Store::names),
        )?;

        reader.store_of = choose_stores(model, &stores, rules);
        for (index, store) in stores.into_iter().enumerate() {
            let is_wanted = |param: &Param| reader.store_of[param.index()] == Some(index);
            // A checkpoint knows its base by a digest, so whatever else the base holds does not matter.
            let refuses_strays = index == OWN || matches!(weights.own(), Weights::Adapter(_));
            let matched = store.match_to(model, rules, is_wanted, refuses_strays)?;
            reader.stores.push(MatchedStore { store, matched });
        }

        // A type that cannot be read is refused now, not in the middle of loading.
        for param in model.params() {
            reader.dtype(param)?;
        }
        Ok(reader)
    }

    /// How `param` is stored.
    pub fn dtype(&self, param: &Param) -> Result<Dtype> {
        match self.store_of[param.index()] {
            Some(index) => self.stores[index].store.dtype(param),
            None => Ok(Dtype::F32),
        }
    }

    /// Whether `param` is read, unchanged, from the last store: the base if there is one.
    pub fn is_in_last_store(&self, param: &Param) -> bool {
        let Some(last) = self.stores.last() else {
            return false;
        };
        self.store_of[param.index()] == Some(self.stores.len() - 1)
            && !last.matched.stored_rows.contains_key(param.path())
    }

    /// Fills `out` with a region of `param`.
    pub fn read(&mut self, param: &Param, region: &Region, out: &mut [f32]) -> Result<()> {
        let Some(index) = self.store_of[param.index()] else {
            return initialize(param, self.seed, region, out);
        };
        let MatchedStore { store, matched } = &mut self.stores[index];
        if let Some(&stored_rows) = matched.stored_rows.get(param.path()) {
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
        for copy in matched.copies.get(param.path()).into_iter().flatten() {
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

    /// The checkpoint, if the weights come from one. It is never a base.
    pub fn checkpoint(&mut self) -> Option<&mut Checkpoint> {
        match &mut self.stores.first_mut()?.store {
            Store::Checkpoint { checkpoint, .. } => Some(checkpoint),
            Store::Published { .. } => None,
        }
    }
}

/// The store that must have each parameter; `None` for a fresh one.
fn choose_stores(model: &Model, stores: &[Store], rules: &LoadRules) -> Vec<Option<usize>> {
    let is_in_own = stores[OWN].has_each(model);
    let has_base = stores.len() > BASE;
    let mut params = model.params().iter();
    let has_adapters =
        has_base || params.any(|param| param.is_adapter() && is_in_own[param.index()]);

    let choose = |param: &Param| {
        if any_matches(&rules.initialize, param.path()) {
            None
        } else if param.is_adapter() {
            has_adapters.then_some(OWN)
        } else if has_base && !is_in_own[param.index()] {
            Some(BASE)
        } else {
            Some(OWN)
        }
    };
    model.params().iter().map(choose).collect()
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
