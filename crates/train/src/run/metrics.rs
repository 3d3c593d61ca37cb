//! `metrics.jsonl`: a line per step, each step once. The same numbers go to TensorBoard and to the loss curve.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::curve::Curve;
use super::tensorboard::EventFile;
use crate::outputs::run_folder::TENSORBOARD;
use crate::{Error, Result};

/// One line. Floats read back exactly, and one that is not finite is written as `null`.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct StepMetrics {
    pub step: u64,
    pub loss: f64,
    pub grad_norm: f64,
    pub lr: f64,
    /// Since the start of the run.
    pub tokens: u64,
    pub tokens_per_second: f64,
    pub model_flops_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    /// Why the weights were not updated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<LoggedSample>,
    /// From the model and from hooks.
    #[serde(flatten)]
    pub named: BTreeMap<String, f64>,
}

/// What the model wrote after one of the prompts in `eval.sample`.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct LoggedSample {
    pub prompt: String,
    pub completion: String,
}

impl fmt::Display for StepMetrics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "loss {:.4}", self.loss)?;
        if let Some(val_loss) = self.val_loss {
            write!(f, "  val_loss {val_loss:.4}")?;
        }
        write!(f, "  {:.0} tokens/s", self.tokens_per_second)
    }
}

pub(crate) struct MetricsFile {
    file: File,
    path: PathBuf,
    events: EventFile,
    curve: Curve,
}

impl MetricsFile {
    /// Opens the file to go on after `step`.
    pub(crate) fn continue_after(path: PathBuf, step: u64) -> Result<Self> {
        let (file, curve) = open_up_to(&path, step).map_err(Error::io("open", &path))?;
        let events = EventFile::continue_after(&path.with_file_name(TENSORBOARD), step)?;
        Ok(Self {
            file,
            path,
            events,
            curve,
        })
    }

    /// The loss of the whole run so far, drawn.
    pub(crate) fn curve(&self) -> Option<String> {
        self.curve.drawn()
    }

    pub(crate) fn append(&mut self, metrics: &StepMetrics) -> Result<()> {
        self.curve.add(metrics.step, metrics.loss);

        let values = serde_json::json!(metrics);
        let mut scalars = Vec::new();
        for (name, value) in values.as_object().into_iter().flatten() {
            if let Some(value) = value.as_f64()
                && name != "step"
            {
                scalars.push((name.as_str(), value));
            }
        }
        self.events.append(metrics.step, &scalars)?;

        self.write_line(metrics)
            .map_err(Error::io("write", &self.path))
    }

    /// One write for the whole line, so that a kill seldom cuts it.
    fn write_line(&self, metrics: &StepMetrics) -> io::Result<()> {
        let line = serde_json::to_string(metrics)? + "\n";
        (&self.file).write_all(line.as_bytes())
    }

    /// Something to call, on any thread, before a checkpoint is committed. Then no step before a
    /// checkpoint is ever missing from the file.
    pub(crate) fn syncer(
        &self,
    ) -> Result<impl FnOnce() -> ashloom_store::Result<()> + Send + use<>> {
        let path = self.path.clone();
        let file = self.file.try_clone().map_err(Error::io("open", &path))?;
        Ok(move || {
            file.sync_data()
                .map_err(ashloom_store::Error::io("write", &path))
        })
    }
}

/// Opens the file for appending, without the lines after `last_step` or one that a kill cut short.
/// Also returns the curve of the lines that stay.
fn open_up_to(path: &Path, last_step: u64) -> io::Result<(File, Curve)> {
    #[derive(Deserialize)]
    struct Line {
        step: u64,
        loss: Option<f64>,
    }

    let file = File::options()
        .create(true)
        .read(true)
        .append(true)
        .open(path)?;
    let mut reader = BufReader::new(&file);
    let mut curve = Curve::default();
    let mut bytes = Vec::new();
    let mut bytes_read = 0;
    let mut bytes_kept = 0;
    while reader.read_until(b'\n', &mut bytes)? > 0 && bytes.ends_with(b"\n") {
        bytes_read += bytes.len() as u64;
        if let Ok(line) = serde_json::from_slice::<Line>(&bytes) {
            if line.step > last_step {
                break;
            }
            curve.add(line.step, line.loss.unwrap_or(f64::NAN));
            bytes_kept = bytes_read;
        }
        bytes.clear();
    }
    file.set_len(bytes_kept)?;
    Ok((file, curve))
}
