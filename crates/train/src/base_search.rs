//! Finds the base that a checkpoint of adapters names.

use ashloom_parallel::Weights;
use ashloom_store::Location;

use crate::hub::{self, HubName, Wanted};
use crate::model_files::CONFIG_FILE;
use crate::source::base::absolute_name;
use crate::{Error, ModelSource, Result, run};

/// The weights that `name` stands for and a lasting name of theirs, if it is a model with weights.
fn weights_at(name: &str) -> Result<Option<(Weights, String)>> {
    if let Some(name) = HubName::unless_local(name) {
        let snapshot = hub::fetch(&name, Wanted::Model)?;
        return Ok(Some((
            Weights::Published(snapshot.folder.into()),
            snapshot.pinned.to_string(),
        )));
    }
    let location = Location::parse(name)?;
    let weights = match run::checkpoint_at(&location)? {
        Some(checkpoint) => Weights::Checkpoint(checkpoint),
        None if location.join(CONFIG_FILE).is_file()? => Weights::Published(location),
        None => return Ok(None),
    };
    let name = weights.folder().map(absolute_name).unwrap_or_default();
    Ok(Some((weights, name.to_string_lossy().into_owned())))
}

impl ModelSource {
    /// This checkpoint on its base, which is at `name` or else where it was. Any other source stays as it is.
    pub(crate) fn with_base_at(mut self, name: Option<&str>) -> Result<Self> {
        let Some(base) = &mut self.base else {
            return Ok(self);
        };
        let Some(folder) = self.weights.folder() else {
            return Ok(self);
        };
        let name = name.unwrap_or(&base.name);
        let gone = |cause: String| {
            Error::Input(format!(
                "{folder} holds adapters, and their base {name} {cause}; say where the base is now with --base"
            ))
        };
        let (weights, lasting_name) = match weights_at(name) {
            Ok(Some(found)) => found,
            Ok(None) => return Err(gone("is no longer there".into())),
            Err(error) if error.is_bad_input() => {
                return Err(gone(format!("cannot be opened ({error})")));
            }
            Err(error) => return Err(error),
        };
        base.name = lasting_name;
        self.weights = self.weights.own().clone().on(Some(weights));
        Ok(self)
    }
}
