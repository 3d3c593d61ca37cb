//! Weights from any source, matched to a model's parameters.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::engine::Cpu;
use ashloom_core::{Model, Param, Pattern};
use ashloom_store::{Checkpoint, Dtype, Location, Published, Region};

use super::{LoadRules, Weights, param_of_state};
use crate::{Error, Result};

/// Reads any region of any of a model's parameters, without an engine.
pub struct WeightReader<'a> {
    model: &'a Model,
    rules: &'a LoadRules,
    seed: u64,
    /// `None` for fresh weights.
    store: Option<Store>,
    /// By parameter: the names of stored tensors that must equal it.
    copies: BTreeMap<String, Vec<String>>,
}

enum Store {
    Checkpoint(Box<Checkpoint>),
    /// With the prefix that its names leave out.
    Published(Box<Published>, String),
}

fn any_matches(patterns: &[Pattern], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}

impl<'a> WeightReader<'a> {
    /// Checks the stored names and shapes against the model, reading no values. `seed` draws any fresh ones.
    pub fn open(
        model: &'a Model,
        weights: &Weights,
        rules: &'a LoadRules,
        seed: u64,
    ) -> Result<Self> {
        let store = match weights {
            Weights::Fresh => None,
            Weights::Checkpoint(folder) | Weights::Resume(folder) => Some(Store::Checkpoint(
                Checkpoint::open(folder.clone(), rules.budget)?.into(),
            )),
            Weights::Published(folder) => {
                let published = Published::open(folder.clone(), rules.budget)?;
                let is_left_out = |prefix: &String| {
                    !published
                        .tensors()
                        .any(|(name, _)| name.starts_with(prefix))
                };
                let prefix = model
                    .published_forms()
                    .optional_prefix
                    .clone()
                    .filter(is_left_out)
                    .unwrap_or_default();
                Some(Store::Published(published.into(), prefix))
            }
        };
        let copies = store
            .as_ref()
            .map_or_else(|| Ok(BTreeMap::new()), |store| store.match_to(model, rules))?;
        let reader = Self {
            model,
            rules,
            seed,
            store,
            copies,
        };
        reader
            .model
            .params()
            .iter()
            .try_for_each(|param| reader.dtype(param).map(drop))?;
        Ok(reader)
    }

    /// How `param` is stored.
    pub fn dtype(&self, param: &Param) -> Result<Dtype> {
        match self
            .store
            .as_ref()
            .filter(|_| !any_matches(&self.rules.initialize, param.path()))
        {
            Some(store @ Store::Published(published, _)) => {
                Ok(published.dtype(&store.stored_as(param).0)?)
            }
            Some(Store::Checkpoint(checkpoint)) => Ok(checkpoint
                .manifest()
                .tensors
                .get(param.path())
                .map_or(Dtype::F32, |tensor| tensor.dtype)),
            None => Ok(Dtype::F32),
        }
    }

    /// Fills `out` with a region of `param`.
    pub fn read(&mut self, param: &Param, region: &Region, out: &mut [f32]) -> Result<()> {
        let Some(store) = self
            .store
            .as_mut()
            .filter(|_| !any_matches(&self.rules.initialize, param.path()))
        else {
            region.check(param.path(), &param.shape(), out.len())?;
            let (value, index) = (
                param.initial_values(self.seed),
                region.indices_in(&param.shape()),
            );
            Cpu::best().tabulate(out, |at| value(index(at)));
            return Ok(());
        };
        let fused = param
            .fused()
            .filter(|_| matches!(store, Store::Published(..)));
        let stored = fused.map_or_else(
            || region.clone(),
            |fused| region.shifted(fused.dim, fused.offset),
        );
        store.read(&store.stored_as(param).0, &stored, out)?;

        // A file may hold a tied weight twice. If the two differ, tying them would silently change the model.
        const WINDOW: usize = 64 << 10;
        for copy in self.copies.get(param.path()).into_iter().flatten() {
            let mut other = vec![0.0; WINDOW];
            for (window, values) in region.windows(WINDOW).zip(out.chunks(WINDOW)) {
                store.read(copy, &window, &mut other[..values.len()])?;
                if other[..values.len()] != *values {
                    return Err(Error::Weights(format!(
                        "`{copy}` differs from `{}` in {}, though the configuration ties them; \
                         untie them, or skip the first with load.ignore",
                        param.path(),
                        store.folder()
                    )));
                }
            }
        }
        Ok(())
    }

    /// The checkpoint, if the weights come from one.
    pub fn checkpoint(&mut self) -> Option<&mut Checkpoint> {
        if let Some(Store::Checkpoint(checkpoint)) = &mut self.store {
            Some(checkpoint)
        } else {
            None
        }
    }
}

impl Store {
    /// Checks that each parameter has a tensor and each tensor a purpose. Returns those that are copies of parameters.
    fn match_to(&self, model: &Model, rules: &LoadRules) -> Result<BTreeMap<String, Vec<String>>> {
        let (stored, folder) = (self.shapes(), self.folder());
        for (key, patterns, names) in [
            (
                "initialize",
                &rules.initialize,
                model.params().iter().map(Param::path).collect::<Vec<_>>(),
            ),
            ("ignore", &rules.ignore, stored.keys().copied().collect()),
        ] {
            if let Some(pattern) = patterns
                .iter()
                .find(|pattern| !names.iter().any(|name| pattern.matches(name)))
            {
                return Err(Error::Weights(format!(
                    "the pattern `{pattern}` in load.{key} matches no tensor; correct or remove it"
                )));
            }
        }
        let mismatch = |problem, remedy| {
            Error::Weights(format!(
                "{problem}; check that the configuration is its own, or {remedy}"
            ))
        };

        let mut used = BTreeSet::new();
        for param in model.params() {
            let (name, shape) = self.stored_as(param);
            let problem = match stored.get(name.as_str()) {
                None => Some(format!("{folder} lacks the tensor `{name}`")),
                Some(&found) => (found != shape).then(|| {
                    format!(
                        "`{name}` has the shape {found:?} in {folder}, but {shape:?} in the model"
                    )
                }),
            };
            if let Some(problem) = problem.filter(|_| !any_matches(&rules.initialize, param.path()))
            {
                return Err(mismatch(
                    problem,
                    "give the parameter fresh values with load.initialize",
                ));
            }
            used.insert(name);
        }
        let (forms, mut copies) = (model.published_forms(), BTreeMap::<_, Vec<_>>::new());
        for name in stored.into_keys().filter(|&name| {
            !used.contains(name)
                && !any_matches(&rules.ignore, name)
                && !any_matches(&forms.buffers, name)
        }) {
            let Some((copy, path)) = forms.copies.iter().find(|(copy, _)| copy == name) else {
                return Err(mismatch(
                    format!("{folder} has the tensor `{name}`, which the model does not"),
                    "skip the tensor with load.ignore",
                ));
            };
            copies.entry(path.clone()).or_default().push(copy.clone());
        }
        Ok(copies)
    }

    fn folder(&self) -> &Location {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.folder(),
            Self::Published(published, _) => published.folder(),
        }
    }

    /// Each stored weight's name and shape.
    fn shapes(&self) -> BTreeMap<&str, &[usize]> {
        match self {
            Self::Checkpoint(checkpoint) => {
                let weights = checkpoint
                    .manifest()
                    .tensors
                    .iter()
                    .filter(|(name, _)| param_of_state(name).is_none());
                weights
                    .map(|(name, tensor)| (name.as_str(), tensor.shape.as_slice()))
                    .collect()
            }
            Self::Published(published, _) => published.tensors().collect(),
        }
    }

    /// The name and shape of the stored tensor that holds `param`.
    fn stored_as(&self, param: &Param) -> (String, Vec<usize>) {
        let Self::Published(_, prefix) = self else {
            return (param.path().to_owned(), param.shape());
        };
        let (name, shape) = param.published_as();
        (name.strip_prefix(prefix).unwrap_or(name).to_owned(), shape)
    }

    fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        Ok(match self {
            Self::Checkpoint(checkpoint) => checkpoint.read(name, region, out),
            Self::Published(published, _) => published.read(name, region, out),
        }?)
    }
}
