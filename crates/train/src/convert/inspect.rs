//! What a model holds, and whether it is sound.
//!
//! A checkpoint is described from its manifest alone, so its model's type need not be registered.
//! Anything else is built as a model, and described from that model's parameters.

use std::fmt;

use ashloom_parallel::{LAYOUT, WeightReader, Weights, param_of_state};
use ashloom_store::{Budget, Checkpoint, Dtype, Lease, Region};
use serde::Serialize;
use serde_json::Value;

use crate::model_files::RUN;
use crate::progress::ByteProgress;
use crate::source::MODEL;
use crate::{Registry, Result, RunConfig};

/// The number of values that [`verify`] reads at a time from a Hugging Face folder.
const VALUES_PER_READ: usize = 64 << 10;
/// The widest that the column of tensor names is padded to.
const MAX_NAME_WIDTH: usize = 120;

/// A description of a checkpoint, a Hugging Face folder or a configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// `checkpoint`, `huggingface` or `config`.
    pub kind: &'static str,
    /// Where the model was found.
    pub location: String,
    /// The version of a checkpoint's format.
    pub format_version: Option<u64>,
    /// The model's type.
    pub model_type: Option<String>,
    /// The step of a run's checkpoint.
    pub step: Option<u64>,
    /// The layout that wrote a checkpoint.
    pub layout: Option<String>,
    /// The model that has the weights which a checkpoint of adapters leaves out, or that a PEFT folder is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
    /// The weights' [digest](super::digest), for a caller that has read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The number of weights.
    pub parameters: u64,
    /// The bytes of all tensors, optimizer state included.
    pub bytes: u64,
    /// A checkpoint's files, besides its manifest.
    pub files: Vec<String>,
    /// The logical tensors.
    pub tensors: Vec<TensorSummary>,
}

/// One logical tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TensorSummary {
    /// The tensor's name.
    pub name: String,
    /// The type that its values are stored in.
    pub dtype: Dtype,
    /// The shape of the whole tensor, however it is sharded.
    pub shape: Vec<usize>,
}

/// Describes `model`, as [`Registry::resolve`] finds it. Of a checkpoint only the manifest is read,
/// and the model's type need not be registered.
pub fn inspect(registry: &Registry, model: &str, budget: Budget) -> Result<Inspection> {
    match registry.find_checkpoint(model)? {
        Some(folder) => Ok(describe_checkpoint(&Checkpoint::open(folder, budget)?)),
        None => describe_model(registry, model, budget, false),
    }
}

/// [`inspect`], after reading every byte.
///
/// A checkpoint's checksums are checked, and so is its base if it has one. A Hugging Face folder has none, so for a folder this shows
/// that its files are whole and hold the tensors of its configuration.
pub fn verify(registry: &Registry, model: &str, budget: Budget) -> Result<Inspection> {
    let Some(folder) = registry.find_checkpoint(model)? else {
        return describe_model(registry, model, budget, true);
    };

    let _lease = Lease::for_reading(&folder);
    let mut checkpoint = Checkpoint::open(folder, budget)?;
    let mut progress = ByteProgress::new("verified", checkpoint.manifest().tensor_bytes());
    checkpoint.verify(|done| progress.set(done))?;
    if checkpoint.manifest().base.is_some() {
        registry
            .open_checkpoint(checkpoint.folder().clone())?
            .check_base(budget, None)?;
    }
    Ok(describe_checkpoint(&checkpoint))
}

fn describe_checkpoint(checkpoint: &Checkpoint) -> Inspection {
    let manifest = checkpoint.manifest();
    let metadata = |key: &str| manifest.metadata.get(key).unwrap_or(&Value::Null);

    let shard_files = manifest.files.iter().map(|file| file.name.as_str());
    let files = shard_files.chain(manifest.attachment_names());
    let mut inspection = Inspection {
        kind: "checkpoint",
        location: checkpoint.folder().to_string(),
        format_version: Some(manifest.version()),
        model_type: metadata(MODEL)["model_type"].as_str().map(String::from),
        step: metadata(RUN)["step"].as_u64(),
        layout: metadata(LAYOUT).as_str().map(String::from),
        base: manifest.base.as_ref().map(|base| base.name.clone()),
        files: files.map(String::from).collect(),
        ..Inspection::default()
    };

    for (name, tensor) in &manifest.tensors {
        inspection.add_tensor(TensorSummary {
            name: name.clone(),
            dtype: tensor.dtype,
            shape: tensor.shape.clone(),
        });
    }
    inspection
}

/// Describes a Hugging Face folder or a configuration. `reads_weights` also reads every stored
/// weight.
fn describe_model(
    registry: &Registry,
    model: &str,
    budget: Budget,
    reads_weights: bool,
) -> Result<Inspection> {
    let source = registry.resolve(model)?;
    let params = source.model().params();
    let is_stored = *source.weights() != Weights::Fresh;

    let mut rules = RunConfig::default().load_rules();
    rules.budget = budget;
    let mut reader = WeightReader::open(source.model(), source.weights(), &rules, 0)?;

    let mut inspection = Inspection {
        kind: if is_stored { "huggingface" } else { "config" },
        location: model.to_owned(),
        base: source.base.as_ref().map(|base| base.name.clone()),
        model_type: source.config()["model_type"].as_str().map(String::from),
        ..Inspection::default()
    };
    for param in params {
        inspection.add_tensor(TensorSummary {
            name: param.path().to_owned(),
            dtype: reader.dtype(param)?,
            shape: param.shape(),
        });
    }

    if reads_weights && is_stored {
        let mut progress = ByteProgress::new("read", inspection.bytes);
        let mut values = vec![0.0; VALUES_PER_READ];
        for (param, tensor) in params.iter().zip(&inspection.tensors) {
            for window in Region::whole(&tensor.shape).windows(VALUES_PER_READ) {
                reader.read(param, &window, &mut values[..window.len()])?;
                progress.add(window.len() * tensor.dtype.size());
            }
        }
    }
    Ok(inspection)
}

impl Inspection {
    /// Lists a tensor and adds it to the totals, which saturate because shapes come from a file.
    fn add_tensor(&mut self, tensor: TensorSummary) {
        let count = tensor.shape.iter().product::<usize>() as u64;
        let is_optimizer_state = param_of_state(&tensor.name).is_some();
        if !is_optimizer_state {
            self.parameters = self.parameters.saturating_add(count);
        }
        self.bytes = self
            .bytes
            .saturating_add(count * tensor.dtype.size() as u64);
        self.tensors.push(tensor);
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut row = |label: &str, value: &str| writeln!(f, "{label:12} {}", printable(value));

        row(self.kind, &self.location)?;
        if let Some(version) = self.format_version {
            let file_count = self.files.len();
            row(
                "format",
                &format!("version {version}, {file_count} file(s)"),
            )?;
        }
        if let Some(model_type) = &self.model_type {
            row("model", model_type)?;
        }
        if let Some(step) = self.step {
            row("step", &step.to_string())?;
        }
        if let Some(layout) = &self.layout {
            row("layout", layout)?;
        }
        if let Some(base) = &self.base {
            row("base", base)?;
        }
        if let Some(digest) = &self.digest {
            row("digest", digest)?;
        }
        row("parameters", &self.parameters.to_string())?;
        row("size", &indicatif::BinaryBytes(self.bytes).to_string())?;
        writeln!(f)?;

        let longest_name = self.tensors.iter().map(|tensor| tensor.name.len()).max();
        let width = longest_name.unwrap_or(0).min(MAX_NAME_WIDTH);
        for TensorSummary { name, dtype, shape } in &self.tensors {
            writeln!(f, "{:width$}  {dtype:4}  {shape:?}", printable(name))?;
        }
        Ok(())
    }
}

/// Names come from a file, and must not reach a terminal as control codes.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
