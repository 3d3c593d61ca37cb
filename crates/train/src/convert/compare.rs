//! Whether two models have the same values, and how far apart they are where they do not.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ashloom_core::Param;
use ashloom_parallel::{LoadRules, WeightReader, param_of_state};
use ashloom_store::{Budget, Checkpoint, Lease, Region};
use serde::Serialize;

use super::average::share_of_budget;
use crate::digest::{VALUES_PER_READ, digest_of, tensor_hash};
use crate::progress::ByteProgress;
use crate::text::escape_controls;
use crate::{Registry, Result};

/// How two models differ.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether every tensor has the same bits in both.
    pub identical: bool,
    /// The number of tensors that either has. Optimizer state counts only if both have some.
    pub tensors: usize,
    /// The tensors that differ, by name.
    pub differences: Vec<TensorDifference>,
}

/// How one tensor differs between two models.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorDifference {
    /// The tensor's name.
    pub name: String,
    /// Its shape in each model that has it. Unless they are equal, the numbers below are zero.
    pub shapes: [Option<Vec<usize>>; 2],
    /// The number of values whose bits differ.
    pub values: u64,
    /// The largest distance between two values.
    pub max_abs: f64,
    /// The norm of the difference, over the larger of the two tensors' norms.
    pub relative: f64,
}

/// The digest of a model's weights, which is the same under every layout, and as a checkpoint or an `f32` export.
/// For a checkpoint of adapters it leaves out the base.
///
/// # Errors
/// If `model` cannot be found, or its tensors cannot be read.
///
/// # Example
/// ```no_run
/// # use ashloom_store::Budget;
/// # use ashloom_train::{Registry, convert::digest};
/// # fn example(registry: &Registry) -> ashloom_train::Result<()> {
/// println!("{}", digest(registry, "runs/first", Budget::default())?);
/// # Ok(()) }
/// ```
pub fn digest(registry: &Registry, model: &str, budget: Budget) -> Result<String> {
    let mut tensors = StoredTensors::open(registry, model, budget)?;
    tensors.drop_optimizer_state();
    let mut progress = ByteProgress::new("read", tensors.bytes());

    let mut hashes = Vec::new();
    for (name, shape) in &tensors.shapes {
        let read = |window: &Region, values: &mut [f32]| {
            progress.add(size_of_val(values));
            tensors.reader.read(name, window, values)
        };
        hashes.push(tensor_hash(name, shape, read)?);
    }
    Ok(digest_of(hashes.iter()))
}

/// Compares all tensors of two models, as [`Registry::resolve`] finds them, within the memory `budget`.
///
/// # Errors
/// If either model cannot be found or read, or if `budget` is too small to read both at once.
/// Models that differ are no error.
///
/// # Example
/// ```no_run
/// # use ashloom_store::Budget;
/// # use ashloom_train::{Registry, convert::diff};
/// # fn example(registry: &Registry) -> ashloom_train::Result<()> {
/// let comparison = diff(registry, "runs/first", "runs/second", Budget::default())?;
/// for tensor in &comparison.differences {
///     println!("{} differs by up to {}", tensor.name, tensor.max_abs);
/// }
/// # Ok(()) }
/// ```
pub fn diff(registry: &Registry, first: &str, second: &str, budget: Budget) -> Result<Comparison> {
    let budget = share_of_budget(budget, 2)?;
    let mut first = StoredTensors::open(registry, first, budget)?;
    let mut second = StoredTensors::open(registry, second, budget)?;
    if !(first.has_optimizer_state() && second.has_optimizer_state()) {
        first.drop_optimizer_state();
        second.drop_optimizer_state();
    }

    let mut progress = ByteProgress::new("compared", first.bytes());
    let names: BTreeSet<&String> = first.shapes.keys().chain(second.shapes.keys()).collect();
    let mut differences = Vec::new();
    for &name in &names {
        let mut difference = TensorDifference {
            name: name.clone(),
            shapes: [
                first.shapes.get(name).cloned(),
                second.shapes.get(name).cloned(),
            ],
            ..TensorDifference::default()
        };
        if let Some(shape) = difference.common_shape().cloned() {
            difference.measure(
                &shape,
                [&mut first.reader, &mut second.reader],
                &mut progress,
            )?;
            if difference.values == 0 {
                continue;
            }
        }
        differences.push(difference);
    }
    Ok(Comparison {
        identical: differences.is_empty(),
        tensors: names.len(),
        differences,
    })
}

impl TensorDifference {
    fn common_shape(&self) -> Option<&Vec<usize>> {
        let [first, second] = &self.shapes;
        first.as_ref().filter(|_| first == second)
    }

    fn measure(
        &mut self,
        shape: &[usize],
        mut readers: [&mut Reader; 2],
        progress: &mut ByteProgress,
    ) -> Result<()> {
        let mut values = [Vec::new(), Vec::new()];
        let mut squared_norms = [0f64; 2];
        let mut squared_distance = 0f64;
        for window in Region::whole(shape).windows(VALUES_PER_READ) {
            for (reader, values) in readers.iter_mut().zip(&mut values) {
                values.resize(window.len(), 0.0);
                reader.read(&self.name, &window, values)?;
            }
            for (&first, &second) in values[0].iter().zip(&values[1]) {
                squared_norms[0] += f64::from(first).powi(2);
                squared_norms[1] += f64::from(second).powi(2);
                if first.to_bits() != second.to_bits() {
                    let distance = (f64::from(first) - f64::from(second)).abs();
                    self.values += 1;
                    self.max_abs = std::cmp::max_by(self.max_abs, distance, f64::total_cmp);
                    squared_distance += distance * distance;
                }
            }
            progress.add(size_of::<f32>() * window.len());
        }
        let squared_norm = squared_norms[0]
            .max(squared_norms[1])
            .max(f64::MIN_POSITIVE);
        self.relative = (squared_distance / squared_norm).sqrt();
        Ok(())
    }
}

/// A checkpoint is read by its manifest, so its model's type need not be registered.
enum Reader {
    Checkpoint {
        checkpoint: Box<Checkpoint>,
        _lease: Lease,
    },
    Model {
        reader: Box<WeightReader>,
        params: BTreeMap<String, Param>,
    },
}

impl Reader {
    fn read(&mut self, name: &str, window: &Region, values: &mut [f32]) -> Result<()> {
        match self {
            Self::Checkpoint { checkpoint, .. } => Ok(checkpoint.read(name, window, values)?),
            Self::Model { reader, params } => Ok(reader.read(&params[name], window, values)?),
        }
    }
}

struct StoredTensors {
    shapes: BTreeMap<String, Vec<usize>>,
    reader: Reader,
}

impl StoredTensors {
    fn open(registry: &Registry, model: &str, budget: Budget) -> Result<Self> {
        if let Some(folder) = registry.find_checkpoint(model)? {
            let _lease = Lease::for_reading(&folder);
            let checkpoint = Box::new(Checkpoint::open(folder, budget)?);
            let tensors = checkpoint.manifest().tensors.iter();
            return Ok(Self {
                shapes: tensors
                    .map(|(name, tensor)| (name.clone(), tensor.shape.clone()))
                    .collect(),
                reader: Reader::Checkpoint { checkpoint, _lease },
            });
        }

        let source = registry.resolve(model)?;
        let mut rules = LoadRules::default();
        rules.budget = budget;
        let reader = Box::new(WeightReader::open(
            source.model(),
            source.weights(),
            &rules,
            0,
        )?);
        let by_path = |param: &Param| (param.path().to_owned(), param.clone());
        let params: BTreeMap<String, Param> = source.model().params().iter().map(by_path).collect();
        Ok(Self {
            shapes: params
                .iter()
                .map(|(path, param)| (path.clone(), param.shape()))
                .collect(),
            reader: Reader::Model { reader, params },
        })
    }

    fn has_optimizer_state(&self) -> bool {
        self.shapes
            .keys()
            .any(|name| param_of_state(name).is_some())
    }

    fn drop_optimizer_state(&mut self) {
        self.shapes.retain(|name, _| param_of_state(name).is_none());
    }

    /// In `f32`. It saturates, because shapes come from a file.
    fn bytes(&self) -> u64 {
        let counts = self
            .shapes
            .values()
            .map(|shape| shape.iter().product::<usize>() as u64);
        counts
            .fold(0, u64::saturating_add)
            .saturating_mul(size_of::<f32>() as u64)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.identical {
            return writeln!(
                f,
                "identical: all {} tensors have the same bits",
                self.tensors
            );
        }
        writeln!(
            f,
            "{} of {} tensors differ\n",
            self.differences.len(),
            self.tensors
        )?;
        writeln!(f, "      values    largest   relative")?;
        for difference in &self.differences {
            let TensorDifference {
                values,
                max_abs,
                relative,
                ..
            } = difference;
            let name = escape_controls(&difference.name);
            match &difference.shapes {
                [Some(first), Some(second)] if first == second => {
                    writeln!(f, "{values:>12} {max_abs:>10.2e} {relative:>10.2e}  {name}")?
                }
                [Some(first), Some(second)] => {
                    writeln!(f, "{:>34}  {name}", format!("{first:?} and {second:?}"))?
                }
                [Some(_), None] => writeln!(f, "{:>34}  {name}", "only in the first")?,
                [None, _] => writeln!(f, "{:>34}  {name}", "only in the second")?,
            }
        }
        Ok(())
    }
}
