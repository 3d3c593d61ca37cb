//! The base of a model with adapters: its name, and whether it is still the same.
//!
//! A checkpoint of adapters leaves out the frozen weights, and records their base's name with a digest of their
//! values. The digest does not depend on the files that hold those values, so a base may be moved, imported or
//! resharded.

use std::collections::BTreeMap;
use std::path::{self, PathBuf};

use ashloom_core::Param;
use ashloom_parallel::{BaseLink, Job, LoadRules, Training, WeightReader, Weights};
use ashloom_store::{Base, Budget, Location, Region};

use super::ModelSource;
use super::base_source::{BaseSource, Expected};
use crate::digest::{digest_of, tensor_hash};
use crate::{Error, Result};

/// A hash of each of some parameters' names and values, by their paths.
type Hashes = BTreeMap<String, u64>;

/// Reads all of `params`. The processes of a `job` divide them.
fn hashes_of<'a>(
    reader: &mut WeightReader,
    params: impl Iterator<Item = &'a Param>,
    job: Option<&Job>,
) -> Result<Hashes> {
    let (index, processes) = job.map_or((0, 1), |job| (job.index(), job.processes()));
    let mut hashes = Hashes::new();
    for param in params.skip(index).step_by(processes) {
        let read = |window: &Region, values: &mut [f32]| Ok(reader.read(param, window, values)?);
        hashes.insert(
            param.path().to_owned(),
            tensor_hash(param.path(), &param.shape(), read)?,
        );
    }

    match job {
        Some(job) => Ok(job
            .exchange("checking weights", hashes)?
            .into_iter()
            .flatten()
            .collect()),
        None => Ok(hashes),
    }
}

/// A name for `location` that does not depend on the working directory.
pub(crate) fn absolute_name(location: &Location) -> PathBuf {
    let name = location.describe();
    if location.is_in_object_store() {
        name
    } else {
        path::absolute(&name).unwrap_or(name)
    }
}

impl ModelSource {
    /// The name of the model that this one's adapters are on, or that new adapters would be on. It is `None` for
    /// fresh weights, and for a checkpoint that holds both adapters and all else.
    pub(crate) fn base_name(&self) -> Option<String> {
        if let Some(base) = &self.base {
            return Some(base.name.clone());
        }
        match (&self.weights, &self.pinned) {
            _ if self.has_stored_adapters => None,
            (Weights::Published(_), Some(pinned)) => Some(pinned.to_string()),
            (weights, _) => Some(
                absolute_name(weights.folder()?)
                    .to_string_lossy()
                    .into_owned(),
            ),
        }
    }

    /// Reads the base of a checkpoint, if it has one, and refuses it unless it has the weights that it had.
    /// With a `job` this is collective.
    pub(crate) fn check_base(&self, budget: Budget, job: Option<&Job>) -> Result<()> {
        self.checked_hashes(budget, job).map(drop)
    }

    fn checked_hashes(&self, budget: Budget, job: Option<&Job>) -> Result<Option<Hashes>> {
        let Some(BaseSource {
            name,
            expected: Some(Expected { digest, model }),
        }) = &self.base
        else {
            return Ok(None);
        };
        let changed = |how: &str| {
            let folder = self
                .weights
                .folder()
                .map(Location::to_string)
                .unwrap_or_default();
            Error::Input(format!(
                "{folder} holds adapters, and {name} is not the base that they were trained on: {how}; restore that \
                 base, or say where it is now with --base"
            ))
        };

        let mut rules = LoadRules::default();
        rules.budget = budget;
        let mut reader = match WeightReader::open(model, &self.weights, &rules, 0) {
            Err(ashloom_parallel::Error::Weights(problem)) => {
                return Err(changed(problem.split(';').next().unwrap_or_default()));
            }
            opened => opened?,
        };
        let in_base: Vec<_> = model
            .params()
            .iter()
            .filter(|param| reader.is_in_last_store(param))
            .collect();
        let hashes = hashes_of(&mut reader, in_base.into_iter(), job)?;
        if digest_of(hashes.values()) != *digest {
            return Err(changed("its weights have changed"));
        }
        Ok(Some(hashes))
    }

    /// What a run of this model can leave out of its checkpoints. Any earlier base is checked on the way. Collective.
    pub(crate) fn link_to_base(
        &self,
        training: &[Option<Training>],
        rules: &LoadRules,
        job: &Job,
    ) -> Result<Option<BaseLink>> {
        let checked = self.checked_hashes(rules.budget, Some(job))?;
        // A base's name could not say that its averages were read.
        let is_average = rules.ema && self.base.is_none();
        let Some(name) = self
            .base_name()
            .filter(|_| self.adapters.is_some() && !is_average)
        else {
            return Ok(None);
        };

        let mut reader = WeightReader::open(&self.model, &self.weights, rules, 0)?;
        let is_left_out =
            |param: &&Param| training[param.index()].is_none() && reader.is_in_last_store(param);
        let left_out: Vec<_> = self.model.params().iter().filter(is_left_out).collect();
        if left_out.is_empty() {
            return Ok(None);
        }

        let hashes = match checked {
            Some(hashes) => hashes,
            None => hashes_of(&mut reader, left_out.iter().copied(), Some(job))?,
        };
        let digest = digest_of(left_out.iter().filter_map(|param| hashes.get(param.path())));
        Ok(Some(BaseLink {
            record: Base::new(name, digest),
            params: left_out.into_iter().map(Param::index).collect(),
        }))
    }

    /// A digest of all weights, by which a resumed run knows its frozen model. Collective.
    pub(crate) fn digest(&self, budget: Budget, seed: u64, job: &Job) -> Result<String> {
        self.check_base(budget, Some(job))?;
        let mut rules = LoadRules::default();
        rules.budget = budget;
        let mut reader = WeightReader::open(&self.model, &self.weights, &rules, seed)?;
        let hashes = hashes_of(&mut reader, self.model.params().iter(), Some(job))?;
        Ok(digest_of(hashes.values()))
    }
}
