//! The tensors of a checkpoint or a Hugging Face folder, under the names that a model knows them by.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::{Model, Param, Pattern};
use ashloom_store::{Checkpoint, Dtype, Location, Published, Region};

use super::names::{average_name, param_of_state};
use super::published_names::{Source, find_sources, unwrapped};
use super::source::{LoadRules, Weights};
use crate::error::{Error, Result};

/// A tied weight is compared with its stored copy this many values at a time.
const COMPARED_AT_ONCE: usize = 64 << 10;

/// What matching the stored tensors to a model found.
#[derive(Default)]
pub(super) struct Matched {
    /// For the path of a parameter, the names of stored tensors that must equal it.
    pub copies: BTreeMap<String, Vec<String>>,
    /// For the path of a table with a row for each token, how many of its rows are stored, if not all.
    pub stored_rows: BTreeMap<String, usize>,
}

/// Each stored weight's shape, by name.
type Shapes<'a> = BTreeMap<&'a str, &'a [usize]>;

pub(super) enum Store {
    Checkpoint {
        checkpoint: Box<Checkpoint>,
        /// Whether a parameter's average is read in its place, where there is one.
        reads_averages: bool,
    },
    Published {
        files: Box<Published>,
        /// By parameter.
        sources: Vec<Source>,
    },
}

pub(super) fn any_matches(patterns: &[Pattern], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}

/// A pattern that matches nothing is most likely misspelled.
pub(super) fn check_patterns<'a>(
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
    pub(super) fn open(
        model: &Model,
        weights: &Weights,
        rules: &LoadRules,
    ) -> Result<Option<Self>> {
        let no_averages = || {
            Error::Weights(
                "there is no average of these weights; give a checkpoint of a run with optim.ema_decay, or leave out load.ema".into(),
            )
        };
        match weights {
            Weights::Fresh | Weights::Published(_) | Weights::Adapter(_) if rules.ema => Err(no_averages()),
            Weights::Fresh => Ok(None),
            Weights::Checkpoint(folder) | Weights::Resume(folder) => {
                let checkpoint = Checkpoint::open(folder.clone(), rules.budget)?;
                let reads_averages = rules.ema && matches!(weights, Weights::Checkpoint(_));
                let is_averaged = |param| {
                    checkpoint
                        .manifest()
                        .tensors
                        .contains_key(&average_name(param))
                };
                if reads_averages && !model.params().iter().any(is_averaged) {
                    return Err(no_averages());
                }
                Ok(Some(Self::Checkpoint {
                    checkpoint: Box::new(checkpoint),
                    reads_averages,
                }))
            }
            Weights::Published(folder) => Ok(Some(Self::of_files(model, Published::open(folder.clone(), rules.budget)?))),
            Weights::Adapter(folder) => {
                let files = Published::open_adapter(folder.clone(), rules.budget)?;
                Ok(Some(Self::of_files(model, files)))
            }
            Weights::OnBase { .. } => Err(Error::Weights(
                "the base of an adapter cannot have adapters itself; merge those with `checkpoint export`".into(),
            )),
        }
    }

    fn of_files(model: &Model, files: Published) -> Self {
        Self::Published {
            sources: find_sources(model, &files),
            files: Box::new(files),
        }
    }

    /// For each parameter, whether there is a tensor of its name.
    pub(super) fn has_each(&self, model: &Model) -> Vec<bool> {
        let shapes = self.shapes();
        let has = |param| shapes.contains_key(self.stored_as(param).0[0].as_str());
        model.params().iter().map(has).collect()
    }

    pub(super) fn names(&self) -> Vec<&str> {
        self.shapes().into_keys().collect()
    }

    /// Checks that each parameter which `is_wanted` has a tensor. With `refuses_strays`, each tensor must also
    /// have a purpose.
    pub(super) fn match_to(
        &self,
        model: &Model,
        rules: &LoadRules,
        is_wanted: impl Fn(&Param) -> bool,
        refuses_strays: bool,
    ) -> Result<Matched> {
        let shapes = self.shapes();
        let mut matched = Matched::default();
        let mut used = BTreeSet::new();
        for param in model.params() {
            let (names, shape) = self.stored_as(param);
            let may_grow =
                rules.grow_vocabulary && param.fused().is_none() && param.experts().is_none();
            if is_wanted(param) {
                for name in &names {
                    let stored = shapes.get(name.as_str()).copied().unwrap_or_default();
                    match rows_of_smaller_table(stored, &shape, model.vocab_size()) {
                        Some(rows) if may_grow => {
                            matched.stored_rows.insert(param.path().to_owned(), rows);
                        }
                        _ => self.check_shape(&shapes, name, &shape)?,
                    }
                }
            }
            used.extend(names);
        }
        if !refuses_strays {
            return Ok(matched);
        }

        let forms = model.published_forms();
        for name in shapes.into_keys() {
            let plain_name = unwrapped(model, name);
            if used.contains(name)
                || any_matches(&rules.ignore, name)
                || any_matches(&forms.buffers, &plain_name)
            {
                continue;
            }
            let Some((_, path)) = forms.copies.iter().find(|(copy, _)| *copy == plain_name) else {
                let problem = format!(
                    "{} has the tensor `{name}`, which the model does not",
                    self.folder()
                );
                return Err(mismatch(&problem, "skip the tensor with load.ignore"));
            };
            matched
                .copies
                .entry(path.clone())
                .or_default()
                .push(name.to_owned());
        }
        Ok(matched)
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

    pub(super) fn folder(&self) -> &Location {
        match self {
            Self::Checkpoint { checkpoint, .. } => checkpoint.folder(),
            Self::Published { files, .. } => files.folder(),
        }
    }

    fn shapes(&self) -> Shapes<'_> {
        match self {
            Self::Checkpoint { checkpoint, .. } => {
                let tensors = checkpoint.manifest().tensors.iter();
                let weights = tensors.filter(|(name, _)| param_of_state(name).is_none());
                weights
                    .map(|(name, tensor)| (name.as_str(), tensor.shape.as_slice()))
                    .collect()
            }
            Self::Published { files, .. } => files.tensors().collect(),
        }
    }

    /// The names of the stored tensors that hold `param`, and the shape of each.
    fn stored_as(&self, param: &Param) -> (Vec<String>, Vec<usize>) {
        let Self::Published { sources, .. } = self else {
            return (vec![param.path().to_owned()], param.shape());
        };
        match &sources[param.index()] {
            Source::One(name) => (vec![name.clone()], param.published_as().1),
            Source::ByExpert(names) => (names.clone(), param.of_one_expert().shape()),
        }
    }

    pub(super) fn dtype(&self, param: &Param) -> Result<Dtype> {
        match self {
            Self::Checkpoint { checkpoint, .. } => {
                let tensor = checkpoint.manifest().tensors.get(param.path());
                Ok(tensor.map_or(Dtype::F32, |tensor| tensor.dtype))
            }
            Self::Published { files, .. } => {
                let (names, _) = self.stored_as(param);
                let first = files.dtype(&names[0])?;
                for name in &names[1..] {
                    // Only `f32` holds the values of both 16-bit types.
                    if files.dtype(name)? != first {
                        return Ok(Dtype::F32);
                    }
                }
                Ok(first)
            }
        }
    }

    pub(super) fn read_param(
        &mut self,
        param: &Param,
        region: &Region,
        out: &mut [f32],
    ) -> Result<()> {
        if let Self::Checkpoint {
            checkpoint,
            reads_averages: true,
        } = self
            && checkpoint
                .manifest()
                .tensors
                .contains_key(&average_name(param))
        {
            return Ok(checkpoint.read(&average_name(param), region, out)?);
        }
        let Self::Published { files, sources } = self else {
            return self.read(param.path(), region, out);
        };
        match (&sources[param.index()], param.fused()) {
            (Source::One(name), None) => files.read(name, region, out)?,
            // A published file may fuse several parameters into one tensor, as GPT-2 does with Q, K and V.
            (Source::One(name), Some(fused)) => {
                files.read(name, &region.shifted(fused.dim, fused.offset), out)?
            }
            (Source::ByExpert(names), _) => {
                region.check(param.path(), &param.shape(), out.len())?;
                read_by_expert(files, names, region, out)?;
            }
        }
        Ok(())
    }

    /// Whether `region` of the tensor `name` has the `expected` values.
    pub(super) fn holds(&mut self, name: &str, region: &Region, expected: &[f32]) -> Result<bool> {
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
            Self::Checkpoint { checkpoint, .. } => Ok(checkpoint.read(name, region, out)?),
            Self::Published { files, .. } => Ok(files.read(name, region, out)?),
        }
    }
}

/// Fills `out` with a region of stacked experts, each of which is the tensor with its name in `names`.
fn read_by_expert(
    files: &mut Published,
    names: &[String],
    region: &Region,
    out: &mut [f32],
) -> Result<()> {
    let of_expert = Region::new(region.ranges()[1..].iter().cloned());
    let window = region.window();
    for (place, expert) in region.ranges()[0].clone().enumerate() {
        // Where this expert's values are among those of the region's box.
        let offset = place * of_expert.len();
        let start = window.start.max(offset);
        let end = window.end.min(offset + of_expert.len());
        if start < end {
            let values = &mut out[start - window.start..end - window.start];
            files.read(
                &names[expert],
                &of_expert.narrow(start - offset..end - offset),
                values,
            )?;
        }
    }
    Ok(())
}

/// The number of stored rows, if `shape` is that of a table with a row for each token, and `stored`
/// differs from it only in having fewer rows.
fn rows_of_smaller_table(stored: &[usize], shape: &[usize], vocab_size: usize) -> Option<usize> {
    let (&stored_rows, stored_rest) = stored.split_first()?;
    let (&rows, rest) = shape.split_first()?;
    (rows == vocab_size && (1..rows).contains(&stored_rows) && stored_rest == rest)
        .then_some(stored_rows)
}
