//! The configuration as a run records it, in `config.toml` and in its checkpoints.
//!
//! The recorded configuration must mean the same run later and from another working directory.

use std::path::{self, Path, PathBuf};

use ashloom_parallel::Weights;

use crate::step_name::StepName;
use crate::{Error, ModelSource, Result, RunConfig};

/// Makes paths absolute, pins names on the hub to their commits, and fills in the defaults that do
/// not depend on a resume.
pub(super) fn resolve(config: &RunConfig, source: &ModelSource) -> Result<RunConfig> {
    let mut config = config.clone();

    make_absolute(&mut config.run.out)?;
    make_absolute(config.data_paths_mut())?;
    make_absolute(&mut config.data.cache)?;

    if let Some(name) = &mut config.run.model {
        resolve_model_name(name, source)?;
    }
    if let Some(name) = &mut config.data.tokenizer {
        resolve_tokenizer_name(name, source)?;
    }
    for name in [&mut config.distill.teacher, &mut config.dpo.reference]
        .into_iter()
        .flatten()
    {
        make_absolute_if_local(name)?;
    }

    config.run.seq_len = Some(config.seq_len(source.model()));
    config.checkpoint.keep_best |= config.eval.patience.is_some();
    Ok(config)
}

fn resolve_model_name(name: &mut String, source: &ModelSource) -> Result<()> {
    if let Some(pinned) = &source.pinned
        && pinned.is_meant_by(name)
    {
        *name = pinned.to_string();
    }

    // A model in a folder has weights. With fresh weights, the folder only shares a preset's name.
    let is_preset = Path::new(name).is_dir() && *source.weights() == Weights::Fresh;
    if !is_preset {
        make_absolute_if_local(name)?;
    }
    Ok(())
}

fn resolve_tokenizer_name(name: &mut String, source: &ModelSource) -> Result<()> {
    if let Some(tokenizer) = source.tokenizer()
        && let Some(pinned) = tokenizer.pinned()
        && pinned.is_meant_by(name)
    {
        *name = pinned.to_string();
    }

    if name != "bytes" {
        make_absolute_if_local(name)?;
    }
    Ok(())
}

fn absolute(path: &Path) -> Result<PathBuf> {
    path::absolute(path).map_err(Error::unreadable(path))
}

fn make_absolute<'a>(paths: impl IntoIterator<Item = &'a mut PathBuf>) -> Result<()> {
    for path in paths {
        *path = absolute(path)?;
    }
    Ok(())
}

/// Leaves alone a `name` that is no file or folder, such as a name on the hub.
fn make_absolute_if_local(name: &mut String) -> Result<()> {
    let path = Path::new(name);
    let is_step_of_run = StepName::split(name).is_some_and(|(run, _)| Path::new(run).is_dir());
    if path.exists() || is_step_of_run {
        *name = absolute(path)?.to_string_lossy().into_owned();
    }
    Ok(())
}
