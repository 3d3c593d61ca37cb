//! Compares a model with values that PyTorch recorded.
//!
//! The record has the form of published weights, with each gradient under its weight's name. So fused
//! tensors, experts and other spellings are found as they are when the model is loaded.

use ashloom_core::host::Values;
use ashloom_core::{Batch, Model, Sample};
use ashloom_parallel::{Layout, LoadRules, WeightReader, Weights};
use ashloom_store::{Budget, Location, Published, Region};

use super::compare::{Tensors, check_in_order};
use super::{gradients, under};
use crate::{Error, ModelSource, Result, RunConfig};

const INPUT_IDS: &str = "input_ids";
const LOGITS: &str = "logits";
const HIDDEN_STATES: &str = "hidden_states.";

/// Checks the model's hidden states and logits on one rank, and then its gradients on one rank and
/// under each of `layouts`. The error names the value nearest the fault.
///
/// `folder` holds a `model.safetensors` that this wrote, for a small `model` and a batch of `ids`:
///
/// ```python
/// out = model(ids, labels=ids, output_hidden_states=True)
/// out.loss.backward()
/// record = {name: p.grad for name, p in model.named_parameters()}
/// record |= {f"hidden_states.{n}": x for n, x in enumerate(out.hidden_states[:-1])}
/// save_file(record | {"input_ids": ids.float(), "logits": out.logits}, f"{folder}/model.safetensors")
/// ```
///
/// The hidden states are optional. Dropout and any auxiliary loss must be off on both sides.
///
/// # Errors
/// [`Error::Mismatch`] if a value differs from the recorded one. It also fails if the record or the
/// weights cannot be read, or if a layout does not suit the model.
///
/// # Example
/// ```no_run
/// # use ashloom_parallel::Layout;
/// # use ashloom_train::{Registry, testing::check_reference};
/// # fn example(registry: &Registry) -> ashloom_train::Result<()> {
/// let source = registry.resolve("fixtures/model")?;
/// check_reference(&source, "fixtures/reference", &[Layout::new(1, 2, 1)])?;
/// # Ok(()) }
/// ```
pub fn check_reference(
    source: &ModelSource,
    folder: impl Into<Location>,
    layouts: &[Layout],
) -> Result<()> {
    let record = Record::read(source.model(), folder.into())?;

    let engine = source.load()?;
    let batch = Batch::new(record.batch.clone(), 0)?;
    let mut outputs = Vec::new();
    for (blocks, state) in engine.hidden_states(&batch)? {
        outputs.push((format!("{HIDDEN_STATES}{blocks}"), state));
    }
    outputs.extend(
        engine
            .logits(&batch)?
            .map(|logits| (LOGITS.to_owned(), logits)),
    );
    outputs.retain(|(name, _)| record.outputs.contains_key(name));
    let got = outputs
        .iter()
        .map(|(name, x)| (name.clone(), Values::of(x.clone()).to_vec()))
        .collect();
    check_in_order(
        &got,
        &record.outputs,
        outputs.iter().map(|(name, _)| name.as_str()),
    )?;

    for layout in [&Layout::default()].into_iter().chain(layouts) {
        let config = RunConfig {
            parallel: layout.clone(),
            ..RunConfig::default()
        };
        let got = gradients(source.engine(&config), layout.ranks(), &record.batch, 1)?;

        // The gradient of an early parameter passes through all later ones.
        let last_first = source
            .model()
            .params()
            .iter()
            .rev()
            .map(|param| param.path());
        let recorded = last_first.filter(|&path| record.gradients.contains_key(path));
        under(layout, check_in_order(&got, &record.gradients, recorded))?;
    }
    Ok(())
}

struct Record {
    batch: Vec<Sample>,
    /// The logits and any hidden states, by their names in the file.
    outputs: Tensors,
    /// By path.
    gradients: Tensors,
}

impl Record {
    fn read(model: &Model, folder: Location) -> Result<Self> {
        let mut file = Published::open(folder.clone(), Budget::default())?;
        let is_output =
            |name: &str| [INPUT_IDS, LOGITS].contains(&name) || name.starts_with(HIDDEN_STATES);
        let outputs = file.tensors().filter(|(name, _)| is_output(name));
        let shapes: Vec<_> = outputs
            .map(|(name, shape)| (name.to_owned(), shape.to_vec()))
            .collect();

        let mut rules = LoadRules::default();
        let mut outputs = Tensors::new();
        let mut seq_len = 0;
        for (name, shape) in shapes {
            let mut values = vec![0.0; shape.iter().product()];
            file.read(&name, &Region::whole(&shape), &mut values)?;
            if let (INPUT_IDS, &[_, len]) = (name.as_str(), &shape[..]) {
                seq_len = len;
            }
            rules.ignore.push(name.as_str().into());
            outputs.insert(name, values);
        }
        let Some(ids) = outputs
            .remove(INPUT_IDS)
            .filter(|_| seq_len > 0 && outputs.contains_key(LOGITS))
        else {
            return Err(Error::Input(format!(
                "{folder} is no record; save `{INPUT_IDS}`, as [batch, seq], and `{LOGITS}` beside the gradients"
            )));
        };

        // A balancing bias is a buffer in transformers, and has no gradient.
        let (biases, trained): (Vec<_>, Vec<_>) = model
            .params()
            .iter()
            .partition(|param| param.balancing_rate().is_some());
        rules.initialize = biases.iter().map(|bias| bias.path().into()).collect();
        let mut reader = WeightReader::open(model, &Weights::Published(folder), &rules, 0)?;
        let mut gradients = Tensors::new();
        for param in trained {
            let mut values = vec![0.0; param.count()];
            reader.read(param, &Region::whole(&param.shape()), &mut values)?;
            gradients.insert(param.path().to_owned(), values);
        }

        Ok(Self {
            batch: ids.chunks(seq_len).map(labelled_with_itself).collect(),
            outputs,
            gradients,
        })
    }
}

/// What transformers trains on when the labels are the inputs.
fn labelled_with_itself(ids: &[f32]) -> Sample {
    let inputs: Vec<u32> = ids.iter().map(|&id| id as u32).collect();
    let targets = inputs[1..]
        .iter()
        .copied()
        .map(Some)
        .chain([None])
        .collect();
    Sample::new(inputs, targets)
}
