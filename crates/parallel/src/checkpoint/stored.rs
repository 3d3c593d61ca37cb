//! The tensors of a checkpoint or a Hugging Face folder, under the names that a model knows them by.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::{Model, Param, Pattern};
use ashloom_store::{Checkpoint, Dtype, Location, Published, Region};

use super::names::param_of_state;
use super::source::{LoadRules, Weights};
use crate::error::{Error, Result};

/// A tied weight is compared with its stored copy this many values at a time.
const COMPARED_AT_ONCE: usize = 64 << 10;

/// The parts that PyTorch's wrappers put into the names of a state dict: `torch.compile`, activation
/// checkpointing and FSDP. DDP's `module` comes only at the start.
const WRAPPERS: [&str; 3] = [
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
];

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
    Checkpoint(Box<Checkpoint>),
    Published {
        files: Box<Published>,
        /// The name in the files of each tensor that the model knows by another.
        renamed: BTreeMap<String, String>,
    },
}

pub(super) fn any_matches(patterns: &[Pattern], name: &str) -> bool {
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
    pub(super) fn open(
        model: &Model,
        weights: &Weights,
        rules: &LoadRules,
    ) -> Result<Option<Self>> {
        match weights {
            Weights::Fresh => Ok(None),
            Weights::Checkpoint(folder) | Weights::Resume(folder) => {
                let checkpoint = Checkpoint::open(folder.clone(), rules.budget)?;
                Ok(Some(Self::Checkpoint(Box::new(checkpoint))))
            }
            Weights::Published(folder) => {
                let files = Box::new(Published::open(folder.clone(), rules.budget)?);
                let renamed = find_renamed(model, &files);
                Ok(Some(Self::Published { files, renamed }))
            }
        }
    }

    /// Checks that each parameter has a tensor and each tensor a purpose.
    pub(super) fn match_to(&self, model: &Model, rules: &LoadRules) -> Result<Matched> {
        let shapes = self.shapes();
        check_patterns(
            "initialize",
            &rules.initialize,
            model.params().iter().map(Param::path),
        )?;
        check_patterns("ignore", &rules.ignore, shapes.keys().copied())?;

        let mut matched = Matched::default();
        let mut used = BTreeSet::new();
        for param in model.params() {
            let (name, shape) = self.stored_as(param);
            if !any_matches(&rules.initialize, param.path()) {
                let stored = shapes.get(name.as_str()).copied().unwrap_or_default();
                match rows_of_smaller_table(stored, &shape, model.vocab_size()) {
                    Some(rows) if rules.grow_vocabulary && param.fused().is_none() => {
                        matched.stored_rows.insert(param.path().to_owned(), rows);
                    }
                    _ => self.check_shape(&shapes, &name, &shape)?,
                }
            }
            used.insert(name);
        }

        let forms = model.published_forms();
        for name in shapes.into_keys() {
            let plain_name = unwrapped(name);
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
            Self::Published { renamed, .. } => {
                let (name, shape) = param.published_as();
                (
                    renamed.get(name).map_or(name, String::as_str).to_owned(),
                    shape,
                )
            }
        }
    }

    pub(super) fn dtype(&self, param: &Param) -> Result<Dtype> {
        let (name, _) = self.stored_as(param);
        match self {
            Self::Checkpoint(checkpoint) => {
                let tensor = checkpoint.manifest().tensors.get(&name);
                Ok(tensor.map_or(Dtype::F32, |tensor| tensor.dtype))
            }
            Self::Published { files, .. } => Ok(files.dtype(&name)?),
        }
    }

    pub(super) fn read_param(
        &mut self,
        param: &Param,
        region: &Region,
        out: &mut [f32],
    ) -> Result<()> {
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
            Self::Checkpoint(checkpoint) => Ok(checkpoint.read(name, region, out)?),
            Self::Published { files, .. } => Ok(files.read(name, region, out)?),
        }
    }
}

/// `name` as the model without PyTorch's wrappers would have saved it.
fn unwrapped(name: &str) -> String {
    let parts = name.split('.').filter(|part| !WRAPPERS.contains(part));
    parts
        .skip_while(|&part| part == "module")
        .collect::<Vec<_>>()
        .join(".")
}

/// For each published name of the model that the files spell differently, their spelling.
fn find_renamed(model: &Model, files: &Published) -> BTreeMap<String, String> {
    let stored: BTreeSet<&str> = files.tensors().map(|(name, _)| name).collect();
    let by_plain_name: BTreeMap<String, &str> =
        stored.iter().map(|&name| (unwrapped(name), name)).collect();
    let forms = model.published_forms();
    let prefix = forms.optional_prefix.as_deref().unwrap_or_default();
    let find = |name: &str| {
        by_plain_name
            .get(name)
            .or_else(|| by_plain_name.get(name.strip_prefix(prefix)?))
    };

    let mut renamed = BTreeMap::new();
    for param in model.params() {
        let (name, _) = param.published_as();
        // safetensors' `save_model` keeps a tied weight under whichever of its names comes first.
        let mut copies = forms.copies.iter().filter(|(_, path)| path == param.path());
        if !stored.contains(name)
            && let Some(&found) = find(name).or_else(|| copies.find_map(|(copy, _)| find(copy)))
        {
            renamed.insert(name.to_owned(), found.to_owned());
        }
    }
    renamed
}

/// The number of stored rows, if `shape` is that of a table with a row for each token, and `stored`
/// differs from it only in having fewer rows.
fn rows_of_smaller_table(stored: &[usize], shape: &[usize], vocab_size: usize) -> Option<usize> {
    let (&stored_rows, stored_rest) = stored.split_first()?;
    let (&rows, rest) = shape.split_first()?;
    (rows == vocab_size && (1..rows).contains(&stored_rows) && stored_rest == rest)
        .then_some(stored_rows)
}
