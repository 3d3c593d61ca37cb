//! A command's inputs, and the checks of each kind of output against them.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use ashloom_store::{Location, Manifest, Series};

use super::model_folder::{self, NewModel};
use super::paths::{CHECKPOINTS, enclosing_checkpoint, is_same_file, real_name, real_path};
use super::run_folder;
use crate::model_files::RUN;
use crate::{Error, Result};

/// Knows what a command reads, and refuses outputs that would harm it or anyone's other files.
#[derive(Default)]
pub(crate) struct Guard {
    /// The real paths of files and folders.
    inputs: Vec<PathBuf>,
}

impl Guard {
    pub(crate) fn new(inputs: impl IntoIterator<Item = Location>) -> Self {
        let inputs = inputs.into_iter().map(|input| real_name(&input)).collect();
        Self { inputs }
    }

    /// Checks a file that `flag` asks for. `is_own` says whether a file that is there already was
    /// written by Ashloom for the same purpose.
    pub(crate) fn check_file(&self, path: &Path, flag: &str, is_own: bool) -> Result<()> {
        check_outside_checkpoints(&path.into(), flag)?;
        let problem = if self.is_input(&path.into()) {
            "is an input of this command"
        } else if path.is_dir() {
            "is a folder"
        } else if has_contents(path) && !is_own {
            "exists, and Ashloom did not write it for this purpose"
        } else {
            return Ok(());
        };
        Err(Error::Input(format!(
            "{} {problem}; choose another {flag}",
            path.display()
        )))
    }

    /// Checks a folder that `flag` asks for, to which files with new names will be added.
    pub(crate) fn check_folder(&self, folder: &Path, flag: &str) -> Result<()> {
        check_outside_checkpoints(&folder.into(), flag)
    }

    /// Checks the file of `--trace`, for a run in the folder `run`.
    pub(crate) fn check_trace(&self, path: &Path, run: &Path) -> Result<()> {
        let real = real_path(path);
        let real_run = real_path(run);
        // The run's files need not exist yet. Its folder of logs has room for other files.
        let is_beside_logs = real.parent() == Some(&real_run.join(run_folder::LOGS));
        let is_taken = run_folder::is_own_path(&real, &real_run) || real_run.starts_with(&real);
        if is_taken && (!is_beside_logs || run_folder::is_log_name(&real)) {
            return Err(Error::Input(format!(
                "{} belongs to the run itself; choose another --trace",
                path.display()
            )));
        }
        self.check_file(path, "--trace", is_trace(path))
    }

    /// Checks that a run may write into `folder`. `data` is all that it trains and validates on, and
    /// its tokenizer.
    pub(crate) fn check_run_folder(&self, folder: &Path, data: &[&PathBuf]) -> Result<()> {
        self.check_folder(folder, "--out")?;
        run_folder::check(folder)?;

        let real_folder = real_path(folder);
        for path in data {
            if run_folder::is_own_path(&real_path(path), &real_folder) {
                return Err(Error::Input(format!(
                    "{} belongs to the run in {}, so it cannot be that run's data; copy it \
                     elsewhere, or choose another --out",
                    path.display(),
                    folder.display()
                )));
            }
        }
        Ok(())
    }

    /// Checks that `new` may be written into `folder`. Returns the files of the earlier output
    /// there, which are the only ones that may be removed.
    pub(crate) fn check_model_folder(
        &self,
        folder: &Location,
        new: &NewModel,
        overwrite: bool,
    ) -> Result<Vec<String>> {
        let refuse = |problem: String| {
            Err(Error::Input(format!(
                "{problem}; name another folder with --to"
            )))
        };
        if self.is_input(folder) || folder.is_file()? {
            return refuse(format!("{folder} is the model itself, or a file"));
        }
        if !(new.is_resumable && starts_a_series(folder)?) {
            check_outside_checkpoints(folder, "--to")?;
        }
        let holds_steps = !Series::new(folder.clone()).steps()?.is_empty();
        if run_folder::is_run(folder) || (holds_steps && real_name(folder).ends_with(CHECKPOINTS)) {
            return refuse(format!(
                "{folder} belongs to a run, which a model there would hide"
            ));
        }

        let replaced = model_folder::files_to_replace(folder, new, overwrite)?;
        for name in &replaced {
            let file = folder.join(name);
            if self.is_input(&file) {
                return refuse(format!("{file} is an input of this command"));
            }
        }
        Ok(replaced)
    }

    fn is_input(&self, location: &Location) -> bool {
        let real = real_name(location);
        self.inputs.iter().any(|input| {
            // Comparing files opens them, which would wait for ever on a pipe.
            let are_files = input.is_file() && real.is_file();
            *input == real || (are_files && is_same_file(input, &real))
        })
    }
}

/// Refuses a place that retention would remove along with a checkpoint.
fn check_outside_checkpoints(location: &Location, flag: &str) -> Result<()> {
    let real = real_name(location);
    // A run's folder of checkpoints is often a link to another disk, where it has any name.
    let is_saved_by_a_run = |folder: &&Path| {
        Series::step_of(folder).is_some()
            && Manifest::read(&Location::from(*folder))
                .is_ok_and(|manifest| manifest.metadata.contains_key(RUN))
    };
    let as_typed = Some(location.path())
        .filter(|path| !path.components().any(|part| part == Component::ParentDir));
    let checkpoint = enclosing_checkpoint(&real)
        .or_else(|| enclosing_checkpoint(as_typed?))
        .or_else(|| real.ancestors().find(is_saved_by_a_run));
    match checkpoint {
        Some(checkpoint) => Err(Error::Input(format!(
            "{location} is, or lies in, the checkpoint {}, which its run may need or remove; \
             choose another {flag}",
            checkpoint.display()
        ))),
        None => Ok(()),
    }
}

/// Whether `folder` would be the first checkpoint of a run, which is how a resharded run is resumed.
fn starts_a_series(folder: &Location) -> Result<bool> {
    let real = real_name(folder);
    if Series::step_of(&real).is_none() || enclosing_checkpoint(&real) != Some(&real) {
        return Ok(false);
    }
    let parent = if folder.is_on_disk() {
        real.parent()
    } else {
        folder.path().parent()
    };
    match parent {
        Some(parent) => Ok(Series::new(folder.with_path(parent)).steps()?.is_empty()),
        None => Ok(false),
    }
}

/// A device or a pipe has no contents to lose.
fn has_contents(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.len() > 0)
}

/// Whether `path` is a plain file whose first bytes are `start`.
pub(crate) fn starts_with(path: &Path, start: &str) -> bool {
    let mut found = vec![0; start.len()];
    path.is_file()
        && File::open(path)
            .and_then(|mut file| file.read_exact(&mut found))
            .is_ok()
        && found == start.as_bytes()
}

/// Whether the file starts with the event that opens every trace of Ashloom's.
pub(crate) fn is_trace(path: &Path) -> bool {
    let mut start = Vec::new();
    if !path.is_file()
        || File::open(path)
            .and_then(|file| file.take(256).read_to_end(&mut start))
            .is_err()
    {
        return false;
    }
    let Some(events) = start.strip_prefix(b"[\n") else {
        return false;
    };
    let mut events = serde_json::Deserializer::from_slice(events).into_iter::<serde_json::Value>();
    matches!(events.next(), Some(Ok(first)) if first["ph"] == "M" && first["args"]["name"] == "ashloom")
}
