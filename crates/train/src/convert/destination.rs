//! A folder that gets a whole model or nothing, and never loses or mixes with files unasked.

use ashloom_parallel::Weights;
use ashloom_store::{Budget, Location, MANIFEST};

use crate::source::{CONFIG_FILE, GENERATION_FILE};
use crate::{Error, ModelSource, Result, Tokenizer};

/// Within the destination, so that the files can be renamed into it whatever it is mounted on.
const STAGING: &str = ".ashloom-partial";

/// Where a conversion writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Destination {
    /// The folder, which must be empty or absent.
    pub folder: Location,
    /// Allows a folder that is not. A model's files in it are then replaced, and all others are left.
    pub overwrite: bool,
}

impl<L: Into<Location>> From<L> for Destination {
    fn from(folder: L) -> Self {
        Self {
            folder: folder.into(),
            overwrite: false,
        }
    }
}

/// Whether a folder with this file is taken for a model.
fn is_mark(name: &str) -> bool {
    [MANIFEST, CONFIG_FILE].contains(&name)
}

fn is_of_a_model(name: &str) -> bool {
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    is_weights || is_mark(name) || name == GENERATION_FILE || Tokenizer::FILE_NAMES.contains(&name)
}

impl Destination {
    /// Runs `write` on a folder of its own, and then moves its files into place.
    pub(super) fn fill(
        &self,
        source: &ModelSource,
        budget: Budget,
        write: impl FnOnce(&Location) -> Result<()>,
    ) -> Result<()> {
        let folder = &self.folder;
        budget.check_for(folder)?;
        let real = |location: &Location| {
            location
                .describe()
                .canonicalize()
                .unwrap_or_else(|_| location.describe())
        };
        if matches!(source.weights(), Weights::Published(own) | Weights::Checkpoint(own) if real(own) == real(folder))
            || folder.is_file()?
        {
            return Err(Error::Input(format!(
                "{folder} is the model itself, or a file; name another folder with --to"
            )));
        }
        let mut old: Vec<_> = folder
            .list()?
            .into_iter()
            .filter(|name| name != STAGING)
            .collect();
        if let Some(name) = old.iter().min().filter(|_| !self.overwrite) {
            return Err(Error::Input(format!(
                "{folder} is not empty (it has {name}); name another folder, or add --overwrite"
            )));
        }
        old.sort_by_key(|name| !is_mark(name));
        let remove_old = || {
            old.iter()
                .filter(|name| is_of_a_model(name))
                .try_for_each(|name| folder.join(name).remove())
        };
        if folder.is_in_object_store() {
            remove_old()?;
            return write(folder);
        }

        let staging = folder.join(STAGING);
        staging.remove()?;
        let result = write(&staging).and_then(|()| {
            remove_old()?;
            let mut new = staging.list()?;
            new.sort_by_key(|name| is_mark(name));
            Ok(new
                .iter()
                .try_for_each(|name| staging.join(name).rename(&folder.join(name)))?)
        });
        result.and(staging.remove().map_err(Error::from))
    }
}
