//! The weighted mean of several models' weights, a window at a time.

use std::collections::BTreeMap;

use ashloom_core::Param;
use ashloom_parallel::{LAYOUT, Layout, WeightReader, Weights};
use ashloom_store::{Budget, Dtype, Manifest, Region, TensorRecord, write_shard};

use super::destination::Destination;
use crate::config::diff::{Settings, differences};
use crate::outputs::model_folder::{ModelFormat, NewModel};
use crate::progress::{ByteProgress, say};
use crate::{Error, ModelSource, Result, RunConfig};

/// Writes the mean of the `models` as a checkpoint in f32, with the configuration and the tokenizer of the first.
///
/// Each model comes with its weight in the mean, which is relative to the others'. All must have the same tensors.
///
/// # Errors
/// [`Error::Input`] if a weight in the mean is negative or their sum is zero, if a model is an
/// architecture without weights or has adapters, if the models differ in shape or tokenizer, or if
/// the memory budget is too small. It also fails if a model cannot be read or `to` cannot be
/// written.
///
/// # Example
/// ```no_run
/// # use ashloom_train::convert::{Destination, average};
/// # use ashloom_train::{Registry, RunConfig};
/// # fn example(registry: &Registry) -> ashloom_train::Result<()> {
/// let models = [
///     (registry.resolve("runs/first")?, 3.0),
///     (registry.resolve("runs/second")?, 1.0),
/// ];
/// average(&models, &Destination::from("soup"), &RunConfig::default())?;
/// # Ok(()) }
/// ```
#[doc(alias = "model_soup", alias = "merge")]
pub fn average(models: &[(ModelSource, f64)], to: &Destination, config: &RunConfig) -> Result<()> {
    let shares = shares_of(models)?;
    let sources = models.iter().map(|(source, _)| source.configured(config));
    let mut sources = sources.collect::<Result<Vec<_>>>()?;
    // The mean has no run, and so no reference of preference tuning.
    sources[0].dpo = None;
    let first = &sources[0];
    for (number, source) in (1..).zip(&sources) {
        check_has_plain_weights(source, number)?;
        check_is_like(source, first)?;
    }

    let budget = config.checkpoint.memory_budget;
    let mut rules = config.load_rules();
    rules.budget = share_of_budget(budget, sources.len())?;
    let mut parts = Vec::new();
    for (source, share) in sources.iter().zip(shares) {
        source.check_base(budget, None)?;
        parts.push(Part {
            reader: WeightReader::open(source.model(), source.weights(), &rules, config.run.seed)?,
            params: params_by_path(source),
            share,
        });
    }

    let layout = Layout::default();
    let split_rules = layout.split_rules(first.model())?;
    let mut manifest = Manifest::default();
    for param in first.model().params() {
        let record = TensorRecord::new(
            Dtype::F32,
            param.shape(),
            split_rules[param.index()].per_value,
        );
        manifest.tensors.insert(param.path().to_owned(), record);
    }
    manifest.metadata.extend(first.metadata(first.context_len));
    manifest
        .metadata
        .insert(LAYOUT.to_owned(), layout.to_string().into());

    let new = NewModel {
        format: ModelFormat::Checkpoint,
        small_files: first.files().keys().cloned().collect(),
        is_resumable: false,
    };
    let inputs = sources.iter().flat_map(ModelSource::inputs).collect();
    to.fill(inputs, &new, budget, |folder| {
        let mut progress = ByteProgress::new("written", manifest.tensor_bytes());
        let mut values = Vec::new();
        let read_mean = |name: &str, region: &Region, mean: &mut [f32]| -> Result<()> {
            mean.fill(0.0);
            values.resize(mean.len(), 0.0);
            for part in &mut parts {
                part.reader.read(part.params[name], region, &mut values)?;
                for (sum, value) in mean.iter_mut().zip(&values) {
                    *sum += part.share * value;
                }
            }
            progress.add(size_of_val(mean));
            Ok(())
        };
        let written = write_shard(folder, &manifest, 0, budget, read_mean)?;
        manifest.files.extend(written.files);

        for (name, bytes) in first.files() {
            manifest.attach(folder, name, bytes)?;
        }
        Ok(manifest.commit(folder)?)
    })
}

/// One of the models.
struct Part<'a> {
    reader: WeightReader,
    params: BTreeMap<&'a str, &'a Param>,
    share: f32,
}

/// Each model's weight over the sum of all.
fn shares_of(models: &[(ModelSource, f64)]) -> Result<Vec<f32>> {
    let weights: Vec<f64> = models.iter().map(|&(_, weight)| weight).collect();
    let total: f64 = weights.iter().sum();
    if !total.is_normal() || weights.iter().any(|&weight| weight < 0.0) {
        return Err(Error::Input(format!(
            "the models' weights are {weights:?}; give numbers of at least 0, with a positive sum"
        )));
    }
    Ok(weights
        .iter()
        .map(|weight| (weight / total) as f32)
        .collect())
}

/// The readers of all models are open at once, so they divide the budget.
pub(super) fn share_of_budget(budget: Budget, models: usize) -> Result<Budget> {
    Budget::new(budget.bytes() / models as u64).map_err(|_| {
        Error::Input(format!(
            "a memory budget of {budget} is too small to read {models} models at once; give --memory-budget {}MiB",
            4 * models
        ))
    })
}

fn params_by_path(source: &ModelSource) -> BTreeMap<&str, &Param> {
    let params = source.model().params().iter();
    params.map(|param| (param.path(), param)).collect()
}

/// What messages call a model that has weights.
fn name_of(source: &ModelSource) -> String {
    source
        .weights()
        .own()
        .folder()
        .map(ToString::to_string)
        .unwrap_or_default()
}

fn check_has_plain_weights(source: &ModelSource, number: usize) -> Result<()> {
    if *source.weights() == Weights::Fresh {
        return Err(Error::Input(format!(
            "model {number} is an architecture without weights; give checkpoints, runs or Hugging Face folders"
        )));
    }
    // An adapter is a product of two matrices, and the product of their means is not the mean of the products.
    if source.adapters.is_some() {
        return Err(Error::Input(format!(
            "{} has adapters, which cannot be averaged as they are; merge them first with `ashloom checkpoint export \
             --dtype f32`",
            name_of(source)
        )));
    }
    Ok(())
}

/// Refuses other tensors or another tokenizer than those of `first`, and warns of other settings.
fn check_is_like(source: &ModelSource, first: &ModelSource) -> Result<()> {
    let name = name_of(source);
    let first_name = name_of(first);
    let params = params_by_path(source);
    let first_params = params_by_path(first);
    let describe = |param: Option<&&Param>| match param {
        Some(param) => format!("{:?}", param.shape()),
        None => "absent".to_owned(),
    };
    for path in first_params.keys().chain(params.keys()) {
        let shape = describe(params.get(path));
        let first_shape = describe(first_params.get(path));
        if shape != first_shape {
            return Err(Error::Input(format!(
                "`{path}` is {first_shape} in {first_name} and {shape} in {name}; average only models of one shape"
            )));
        }
    }

    if let (Some(tokenizer), Some(first_tokenizer)) = (source.tokenizer(), first.tokenizer())
        && !first_tokenizer.has_ids_of(&tokenizer)?
    {
        return Err(Error::Input(format!(
            "{first_name} and {name} have different tokenizers; average only models whose ids stand for the same text"
        )));
    }

    let settings_of = |source: &ModelSource| Settings::from_iter(source.settings.clone());
    for difference in differences(&settings_of(first), &settings_of(source)) {
        say(&format!(
            "warning: {} is {} in {name}; the average takes {} from {first_name}",
            difference.key, difference.right, difference.left
        ));
    }
    Ok(())
}
