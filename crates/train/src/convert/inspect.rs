//! What a model holds, and whether it is sound.

use std::fmt;

use ashloom_parallel::{LAYOUT, WeightReader, Weights, param_of_state};
use ashloom_store::{Budget, Checkpoint, Dtype, Region};
use serde::Serialize;

use super::ByteProgress;
use crate::source::MODEL;
use crate::{Registry, Result, RunConfig};

/// A description of a checkpoint, a Hugging Face folder or a configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// `checkpoint`, `huggingface` or `config`.
    pub kind: &'static str,
    /// Where it was found.
    pub location: String,
    /// The version of a checkpoint's format.
    pub format_version: Option<u64>,
    /// The model's type.
    pub model_type: Option<String>,
    /// The step of a run's checkpoint.
    pub step: Option<u64>,
    /// The layout that wrote a checkpoint.
    pub layout: Option<String>,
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
    /// Its name.
    pub name: String,
    /// How it is stored.
    pub dtype: Dtype,
    /// Its whole shape.
    pub shape: Vec<usize>,
}

impl Inspection {
    fn with_tensors(self, tensors: Vec<TensorSummary>) -> Self {
        let count = |tensor: &TensorSummary| tensor.shape.iter().product::<usize>() as u64;
        let parameters = tensors
            .iter()
            .filter(|tensor| param_of_state(&tensor.name).is_none())
            .map(count)
            .fold(0, u64::saturating_add);
        let bytes = tensors
            .iter()
            .map(|tensor| count(tensor) * tensor.dtype.size() as u64)
            .fold(0, u64::saturating_add);
        Self {
            parameters,
            bytes,
            tensors,
            ..self
        }
    }

    fn of_checkpoint(checkpoint: &Checkpoint) -> Self {
        let manifest = checkpoint.manifest();
        let at = |key: &str, pointer: &str| manifest.metadata.get(key)?.pointer(pointer);
        let tensors = manifest.tensors.iter().map(|(name, tensor)| TensorSummary {
            name: name.clone(),
            dtype: tensor.dtype,
            shape: tensor.shape.clone(),
        });
        let inspection = Self {
            kind: "checkpoint",
            location: checkpoint.folder().to_string(),
            format_version: Some(manifest.version()),
            model_type: at(MODEL, "/model_type").and_then(|name| Some(name.as_str()?.to_owned())),
            step: at(crate::run::RUN, "/step").and_then(|step| step.as_u64()),
            layout: at(LAYOUT, "").and_then(|layout| Some(layout.as_str()?.to_owned())),
            files: manifest
                .files
                .iter()
                .map(|file| file.name.as_str())
                .chain(manifest.attachment_names())
                .map(String::from)
                .collect(),
            ..Self::default()
        };
        inspection.with_tensors(tensors.collect())
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let facts = [
            (self.kind, Some(self.location.clone())),
            (
                "format",
                self.format_version
                    .map(|version| format!("version {version}, {} file(s)", self.files.len())),
            ),
            ("model", self.model_type.clone()),
            ("step", self.step.map(|step| step.to_string())),
            ("layout", self.layout.clone()),
            ("parameters", Some(self.parameters.to_string())),
            ("size", Some(indicatif::BinaryBytes(self.bytes).to_string())),
        ];
        // Names come from a file, and must not reach a terminal as control codes.
        let shown = |text: &str| text.replace(char::is_control, "\u{fffd}");
        facts.iter().try_for_each(|(name, fact)| {
            fact.iter()
                .try_for_each(|fact| writeln!(f, "{name:12} {}", shown(fact)))
        })?;
        let width = self
            .tensors
            .iter()
            .map(|tensor| tensor.name.len())
            .max()
            .unwrap_or(0)
            .min(120);
        writeln!(f)?;
        self.tensors
            .iter()
            .try_for_each(|TensorSummary { name, dtype, shape }| {
                writeln!(f, "{:width$}  {dtype:4}  {shape:?}", shown(name))
            })
    }
}

/// Describes `model`, as [`Registry::resolve`] finds it. Of a checkpoint it reads only the manifest, and its type need
/// not be registered.
pub fn inspect(registry: &Registry, model: &str, budget: Budget) -> Result<Inspection> {
    examine(registry, model, budget, false)
}

/// [`inspect`], after reading every byte. A checkpoint's checksums are checked; a Hugging Face folder has none, so for
/// it this shows that its files are whole and hold the tensors of its configuration.
pub fn verify(registry: &Registry, model: &str, budget: Budget) -> Result<Inspection> {
    examine(registry, model, budget, true)
}

fn examine(
    registry: &Registry,
    model: &str,
    budget: Budget,
    reads_all: bool,
) -> Result<Inspection> {
    if let Some(folder) = registry.find_checkpoint(model)? {
        let mut checkpoint = Checkpoint::open(folder, budget)?;
        if reads_all {
            let mut progress = ByteProgress::new("verified", checkpoint.manifest().tensor_bytes());
            checkpoint.verify(|done| progress.set(done))?;
        }
        return Ok(Inspection::of_checkpoint(&checkpoint));
    }
    let (source, mut rules) = (registry.resolve(model)?, RunConfig::default().load_rules());
    rules.budget = budget;
    let (params, is_stored) = (source.model().params(), *source.weights() != Weights::Fresh);
    let mut reader = WeightReader::open(source.model(), source.weights(), &rules, 0)?;
    let tensors = params.iter().map(|param| {
        Ok(TensorSummary {
            name: param.path().to_owned(),
            dtype: reader.dtype(param)?,
            shape: param.shape(),
        })
    });
    let inspection = Inspection {
        kind: if is_stored { "huggingface" } else { "config" },
        location: model.to_owned(),
        model_type: source.config()["model_type"].as_str().map(String::from),
        ..Inspection::default()
    };
    let inspection = inspection.with_tensors(tensors.collect::<Result<_>>()?);
    if reads_all && is_stored {
        let (mut progress, mut values) = (
            ByteProgress::new("read", inspection.bytes),
            vec![0.0; 64 << 10],
        );
        for (param, tensor) in params.iter().zip(&inspection.tensors) {
            for window in Region::whole(&tensor.shape).windows(values.len()) {
                reader.read(param, &window, &mut values[..window.len()])?;
                progress.add(window.len() * tensor.dtype.size());
            }
        }
    }
    Ok(inspection)
}
