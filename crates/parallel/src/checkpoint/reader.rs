//! Weights from any source, matched to a model's parameters.
//!
//! A parameter's values come from one stored tensor, or from its initializer if there is no source or
//! the rules say so. Opening checks that each parameter has a tensor and each tensor a purpose.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::engine::Cpu;
use ashloom_core::{Model, Param, Pattern};
use ashloom_store::{Checkpoint, Dtype, Location, Published, Region};

use super::names::param_of_state;
use super::source::{LoadRules, Weights};
use crate::error::{Error, Result};

/// A tied weight is compared with its stored copy this many values at a time.
const COMPARED_AT_ONCE: usize = 64 << 10;

/// Reads any region of any of a model's parameters, without an engine.
pub struct WeightReader<'a> {
    rules: &'a LoadRules,
    seed: u64,
    /// `None` for fresh weights.
    store: Option<Store>,
    copies: Copies,
}

/// For the path of a parameter, the names of stored tensors that must equal it.
type Copies = BTreeMap<String, Vec<String>>;

/// Each stored weight's shape, by name.
type Shapes<'a> = BTreeMap<&'a str, &'a [usize]>;

enum Store {
    Checkpoint(Box<Checkpoint>),
    Published {
        files: Box<Published>,
        /// The start of the parameters' paths that its names leave out.
        left_out: String,
    },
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
        let copies = match &store {
            Some(store) => store.match_to(model, rules)?,
            None => Copies::new(),
        };
        let reader = Self {
            rules,
            seed,
            store,
            copies,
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
        store.read_param(param, region, out)?;

        // A file may hold a tied weight twice. If the two differ, tying them would silently change
        // the model.
        for copy in self.copies.get(param.path()).into_iter().flatten() {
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
            Some(Store::Checkpoint(checkpoint)) => Some(checkpoint),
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

fn any_matches(patterns: &[Pattern], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}

/// A pattern that matches nothing is most likely misspelled.
fn check_patterns<'a>(
    key: &str,
    patterns: &[Pattern],
    names: impl Iterator<Item = &'a str> + Clone,
) -> Result<()> {
    for pattern in patterns {
        if !names.clone().any(|name| pattern.matches(name)) {
            return Err(Error::Weights(format!(
                "the pattern `{pattern}` in load.{key} matches no tensor; correct or remove it"
            )));
        }
    }
    Ok(())
}

fn mismatch(problem: &str, remedy: &str) -> Error {
    Error::Weights(format!(
        "{problem}; check that the configuration is its own, or {remedy}"
    ))
}

impl Store {
    fn open(model: &Model, weights: &Weights, rules: &LoadRules) -> Result<Option<Self>> {
        match weights {
            Weights::Fresh => Ok(None),
            Weights::Checkpoint(folder) | Weights::Resume(folder) => {
                let checkpoint = Checkpoint::open(folder.clone(), rules.budget)?;
                Ok(Some(Self::Checkpoint(Box::new(checkpoint))))
            }
            Weights::Published(folder) => {
                let files = Box::new(Published::open(folder.clone(), rules.budget)?);
                let prefix = model
                    .published_forms()
                    .optional_prefix
                    .clone()
                    .unwrap_or_default();
                let has_prefix = files.tensors().any(|(name, _)| name.starts_with(&prefix));
                let left_out = if has_prefix { String::new() } else { prefix };
                Ok(Some(Self::Published { files, left_out }))
            }
        }
    }

    /// Checks that each parameter has a tensor and each tensor a purpose.
    fn match_to(&self, model: &Model, rules: &LoadRules) -> Result<Copies> {
        let shapes = self.shapes();
        check_patterns(
            "initialize",
            &rules.initialize,
            model.params().iter().map(Param::path),
        )?;
        check_patterns("ignore", &rules.ignore, shapes.keys().copied())?;

        let mut used = BTreeSet::new();
        for param in model.params() {
            let (name, shape) = self.stored_as(param);
            if !any_matches(&rules.initialize, param.path()) {
                self.check_shape(&shapes, &name, &shape)?;
            }
            used.insert(name);
        }

        let forms = model.published_forms();
        let mut copies = Copies::new();
        for name in shapes.into_keys() {
            if used.contains(name)
                || any_matches(&rules.ignore, name)
                || any_matches(&forms.buffers, name)
            {
                continue;
            }
            let Some((copy, path)) = forms.copies.iter().find(|(copy, _)| copy == name) else {
                let problem = format!(
                    "{} has the tensor `{name}`, which the model does not",
                    self.folder()
                );
                return Err(mismatch(&problem, "skip the tensor with load.ignore"));
            };
            copies.entry(path.clone()).or_default().push(copy.clone());
        }
        Ok(copies)
    }

    fn check_shape(&self, shapes: &Shapes, name: &str, shape: &[usize]) -> Result<()> {
        let folder = self.folder();
        let problem = match shapes.get(name) {
            Some(&found) if found == shape => return Ok(()),
            Some(found) => {
                format!("`{name}` has the shape {found:?} in {folder}, but {shape:?} in the model")
            }
            None => format!("{folder} lacks the tensor `{name}`"),
        };
        Err(mismatch(
            &problem,
            "give the parameter fresh values with load.initialize",
        ))
    }

    fn folder(&self) -> &Location {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.folder(),
            Self::Published { files, .. } => files.folder(),
        }
    }

    fn shapes(&self) -> Shapes<'_> {
        match self {
            Self::Checkpoint(checkpoint) => {
                let tensors = checkpoint.manifest().tensors.iter();
                let weights = tensors.filter(|(name, _)| param_of_state(name).is_none());
                weights
                    .map(|(name, tensor)| (name.as_str(), tensor.shape.as_slice()))
                    .collect()
            }
            Self::Published { files, .. } => files.tensors().collect(),
        }
    }

    /// The name and shape of the stored tensor that holds `param`.
    fn stored_as(&self, param: &Param) -> (String, Vec<usize>) {
        match self {
            Self::Checkpoint(_) => (param.path().to_owned(), param.shape()),
            Self::Published { left_out, .. } => {
                let (name, shape) = param.published_as();
                (
                    name.strip_prefix(left_out).unwrap_or(name).to_owned(),
                    shape,
                )
            }
        }
    }

    fn dtype(&self, param: &Param) -> Result<Dtype> {
        let (name, _) = self.stored_as(param);
        match self {
            Self::Checkpoint(checkpoint) => {
                let tensor = checkpoint.manifest().tensors.get(&name);
                Ok(tensor.map_or(Dtype::F32, |tensor| tensor.dtype))
            }
            Self::Published { files, .. } => Ok(files.dtype(&name)?),
        }
    }

    fn read_param(&mut self, param: &Param, region: &Region, out: &mut [f32]) -> Result<()> {
        let (name, _) = self.stored_as(param);
        // A published file may fuse several parameters into one tensor, as GPT-2 does with Q, K and V.
        match (&self, param.fused()) {
            (Self::Published { .. }, Some(fused)) => {
                self.read(&name, &region.shifted(fused.dim, fused.offset), out)
            }
            _ => self.read(&name, region, out),
        }
    }

    /// Whether `region` of the tensor `name` has the `expected` values.
    fn holds(&mut self, name: &str, region: &Region, expected: &[f32]) -> Result<bool> {
        let mut buffer = vec![0.0; COMPARED_AT_ONCE];
        for (window, expected) in region
            .windows(COMPARED_AT_ONCE)
            .zip(expected.chunks(COMPARED_AT_ONCE))
        {
            let stored = &mut buffer[..expected.len()];
            self.read(name, &window, stored)?;
            if stored != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn read(&mut self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        match self {
            Self::Checkpoint(checkpoint) => Ok(checkpoint.read(name, region, out)?),
            Self::Published { files, .. } => Ok(files.read(name, region, out)?),
        }
    }
}
