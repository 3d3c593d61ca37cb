//! Stored weights of either kind, matched to a model's parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ashloom_core::{Model, Param, Pattern};
use ashloom_store::{Checkpoint, Published, Region};

use super::{LoadRules, STATE_PREFIX, Weights};
use crate::{Error, Result};

pub(super) enum Source {
    Checkpoint(Box<Checkpoint>),
    /// With the prefix that its names leave out.
    Published(Published, String),
}

impl Weights {
    pub(super) fn open(&self, model: &Model, rules: &LoadRules) -> Result<Option<Source>> {
        Ok(match self {
            Self::Fresh => None,
            Self::Checkpoint(folder) | Self::Resume(folder) => {
                Some(Source::Checkpoint(Checkpoint::open(folder, rules.budget)?.into()))
            }
            Self::Published(folder) => {
                let published = Published::open(folder, rules.budget)?;
                let is_left_out = |prefix: &String| !published.tensors().any(|(name, _)| name.starts_with(prefix));
                let prefix = model.published_forms().optional_prefix.clone().filter(is_left_out).unwrap_or_default();
                Some(Source::Published(published, prefix))
            }
        })
    }

    /// Checks names and shapes, reading no values.
    pub(crate) fn check(&self, model: &Model, rules: &LoadRules) -> Result<()> {
        let Some(source) = self.open(model, rules)? else { return Ok(()) };
        let (mut stored, folder) = (source.shapes(), source.folder().display());
        let refuse = |problem: String| Err(Error::Weights(problem));
        for (key, patterns, names) in [
            ("initialize", &rules.initialize, model.params().iter().map(Param::path).collect::<Vec<_>>()),
            ("ignore", &rules.ignore, stored.keys().copied().collect()),
        ] {
            if let Some(pattern) = patterns.iter().find(|pattern| !names.iter().any(|name| pattern.matches(name))) {
                return refuse(format!(
                    "the pattern `{pattern}` in load.{key} matches no tensor; correct or remove it"
                ));
            }
        }

        let mut used = BTreeSet::new();
        for param in model.params() {
            let (name, shape) = source.stored_as(param);
            match stored.get(name.as_str()) {
                _ if any_matches(&rules.initialize, param.path()) => {}
                None => {
                    return refuse(format!(
                        "{folder} lacks the tensor `{name}`; check that the configuration is its own, \
                         or give the parameter fresh values with load.initialize"
                    ));
                }
                Some(&found) if found != shape => {
                    return refuse(format!(
                        "`{name}` has the shape {found:?} in {folder}, but {shape:?} in the model; check that the \
                         configuration is its own, or give the parameter fresh values with load.initialize"
                    ));
                }
                Some(_) => {}
            }
            used.insert(name);
        }
        let forms = model.published_forms();
        stored.retain(|&name, _| {
            !used.contains(name) && !any_matches(&rules.ignore, name) && !any_matches(&forms.buffers, name)
        });
        match stored.keys().find(|&name| !forms.copies.iter().any(|(copy, _)| copy == name)) {
            Some(name) => refuse(format!(
                "{folder} has the tensor `{name}`, which the model does not; check that the configuration is its own, \
                 or skip the tensor with load.ignore"
            )),
            None => Ok(()),
        }
    }
}

pub(super) fn any_matches(patterns: &[Pattern], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}

impl Source {
    pub(super) fn folder(&self) -> &Path {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.folder(),
            Self::Published(published, _) => published.folder(),
        }
    }

    /// Each stored weight's name and shape.
    pub(super) fn shapes(&self) -> BTreeMap<&str, &[usize]> {
        match self {
            Self::Checkpoint(checkpoint) => {
                let weights = checkpoint.manifest().tensors.iter().filter(|(name, _)| !name.starts_with(STATE_PREFIX));
                weights.map(|(name, tensor)| (name.as_str(), tensor.shape.as_slice())).collect()
            }
            Self::Published(published, _) => published.tensors().collect(),
        }
    }

    /// The name and shape of the stored tensor that holds `param`.
    fn stored_as(&self, param: &Param) -> (String, Vec<usize>) {
        let (mut name, mut shape) = (param.path(), param.shape());
        if let Self::Published(_, prefix) = self {
            if let Some(fused) = param.fused() {
                (name, shape[fused.dim]) = (&fused.tensor, fused.total);
            }
            name = name.strip_prefix(prefix).unwrap_or(name);
        }
        (name.to_owned(), shape)
    }

    pub(super) fn read_param(&mut self, param: &Param, region: &Region) -> Result<Vec<f32>> {
        let fused = param.fused().filter(|_| matches!(self, Self::Published(..)));
        let region = fused.map_or_else(|| region.clone(), |fused| region.shifted(fused.dim, fused.offset));
        self.read(&self.stored_as(param).0, &region)
    }

    pub(super) fn read(&mut self, name: &str, region: &Region) -> Result<Vec<f32>> {
        let mut values = vec![0.0; region.len()];
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.read(name, region, &mut values)?,
            Self::Published(published, _) => published.read(name, region, &mut values)?,
        }
        Ok(values)
    }
}
