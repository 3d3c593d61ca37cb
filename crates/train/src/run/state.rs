//! What a checkpoint holds for a run, besides its tensors.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ashloom_store::Checkpoint;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::best::Best;
use super::exactness::Exactness;
use crate::data::Position;
use crate::model_files::RUN;
use crate::reading::Reading;
use crate::{Error, Result, RunConfig};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunState {
    /// The last step taken.
    pub step: u64,
    /// The data position: how many samples were drawn, in all and from each source by its fingerprint.
    pub samples: u64,
    #[serde(default)]
    pub samples_by_source: BTreeMap<String, u64>,
    pub tokens: u64,
    /// Steps in a row that showed signs of divergence.
    pub skips: u64,
    /// The loss of the run's first step, which later losses are judged against.
    #[serde(default)]
    pub first_loss: Option<f64>,
    /// The newest checkpoint whose weights gave a sound step. Retention keeps it.
    #[serde(default)]
    pub good_step: Option<u64>,
    /// The rules by which the run reads its data.
    #[serde(default = "Reading::first")]
    pub reading: Reading,
    pub loss: Option<f64>,
    pub val_loss: Option<f64>,
    /// Only in a run that keeps its best step. Retention keeps that checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
    pub config: RunConfig,
    /// The training data's fingerprint.
    pub data: String,
    /// The digest of the frozen model's weights, if that is another model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen_model: Option<String>,
    /// Only in an exact run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exactness: Option<Exactness>,
    /// Each accepted change of settings, with the step that it followed.
    pub changes: Vec<(u64, String)>,
    /// The checkpoint that this run last branched or rolled back from.
    pub origin: Option<PathBuf>,
    /// Each hook's own state, by its name.
    pub hooks: BTreeMap<String, Value>,
}

impl RunState {
    /// `None` for a checkpoint that the trainer did not write.
    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let Some(state) = checkpoint.manifest().metadata.get(RUN) else {
            return Ok(None);
        };
        match Self::deserialize(state) {
            Ok(state) => Ok(Some(state)),
            Err(error) => Err(Error::Input(format!(
                "{} holds a run that this release cannot read ({error}); upgrade Ashloom",
                checkpoint.folder()
            ))),
        }
    }

    pub(crate) fn best_step(&self) -> Option<u64> {
        self.best.as_ref().map(|best| best.step)
    }

    /// Why the run stops early, if it has used up `eval.patience` before its last step.
    pub(crate) fn reason_to_stop_early(&self) -> Option<String> {
        let best = self.best.as_ref()?;
        let has_stalled = best.validations_since >= self.config.eval.patience?;
        (has_stalled && self.step < self.config.run.steps).then(|| {
            format!(
                "stopped early at step {}: val_loss has not improved since step {}; to go on, raise --patience",
                self.step, best.step
            )
        })
    }

    pub(crate) fn position(&self) -> Position {
        let mut by_source = self.samples_by_source.clone();
        // A run on one source may have recorded only the total.
        if by_source.is_empty() && self.samples > 0 {
            by_source.insert(self.data.clone(), self.samples);
        }
        Position {
            samples: self.samples,
            by_source,
        }
    }

    pub(crate) fn move_to(&mut self, position: Position) {
        self.samples = position.samples;
        self.samples_by_source = position.by_source;
    }

    /// Its entry in the manifest's metadata.
    pub(crate) fn metadata(&self) -> Result<(String, Value)> {
        let state = serde_json::to_value(self)
            .map_err(|error| Error::Input(format!("the run cannot be recorded: {error}")))?;
        Ok((RUN.to_owned(), state))
    }
}
