//! `metrics.jsonl`: a line per step, each step once. The same numbers go to TensorBoard and to the loss curve.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::curve::Curve;
use super::tensorboard::EventFile;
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
    /// From the model and from hooks.
    #[serde(flatten)]
    pub named: BTreeMap<String, f64>,
}

impl fmt::Display for StepMetrics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "loss {:.4}", self.loss)?;
        self.val_loss
            .iter()
            .try_for_each(|loss| write!(f, "  val_loss {loss:.4}"))?;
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
    /// Opens the file to go on after `step`, dropping the lines of later steps and one that a kill cut short.
    pub(crate) fn continue_after(path: PathBuf, step: u64) -> Result<Self> {
        #[derive(Deserialize)]
        struct Line {
            step: u64,
            loss: Option<f64>,
        }

        let mut curve = Curve::default();
        let mut open = || {
            let file = File::options()
                .create(true)
                .read(true)
                .append(true)
                .open(&path)?;
            let (mut reader, mut line, mut read, mut kept) =
                (BufReader::new(&file), Vec::new(), 0, 0);
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                read += line.len() as u64;
                match serde_json::from_slice::<Line>(&line) {
                    Ok(line) if line.step > step => break,
                    Ok(line) => {
                        curve.add(line.step, line.loss.unwrap_or(f64::NAN));
                        kept = read;
                    }
                    Err(_) => {}
                }
                line.clear();
            }
            file.set_len(kept).map(|()| file)
        };
        let file = open().map_err(Error::io("open", &path))?;
        Ok(Self {
            file,
            events: EventFile::continue_after(&path.with_file_name("tensorboard"), step)?,
            path,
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
        let scalars = values
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| *name != "step");
        self.events.append(
            metrics.step,
            scalars.filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?))),
        )?;
        let line = serde_json::to_string(metrics).map_err(std::io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(Error::io("write", &self.path))
    }

    /// Something to call, on any thread, before a checkpoint is committed, so that no step before one is ever missing.
    pub(crate) fn syncer(
        &self,
    ) -> Result<impl FnOnce() -> ashloom_store::Result<()> + Send + use<>> {
        let (file, path) = (
            self.file
                .try_clone()
                .map_err(Error::io("open", &self.path))?,
            self.path.clone(),
        );
        Ok(move || {
            file.sync_data()
                .map_err(ashloom_store::Error::io("write", &path))
        })
    }
}
