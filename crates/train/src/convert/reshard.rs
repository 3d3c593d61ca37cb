//! A new checkpoint from any model, sharded as a layout's ranks would write it.
//!
//! The manifest is planned first: every tensor, and the rule that divides it among the ranks. One
//! process then plays each rank in turn and writes that rank's shard.

use std::collections::HashMap;

use ashloom_core::Param;
use ashloom_parallel::{LAYOUT, Layout, SplitRules, WeightReader, param_of_state};
use ashloom_store::{Base, Checkpoint, Manifest, Region, TensorRecord, write_shard};

use super::destination::Destination;
use crate::model_files::RUN;
use crate::model_files::{Files, is_companion};
use crate::outputs::model_folder::{ModelFormat, NewModel};
use crate::progress::ByteProgress;
use crate::source::base_source::BaseSource;
use crate::{ModelSource, Result, RunConfig};

/// Writes a model's weights, configuration and tokenizer as a checkpoint. Weights keep the type
/// that they are stored in. Adapters come with the weights of their base.
pub fn import(source: &ModelSource, to: &Destination, config: &RunConfig) -> Result<()> {
    write_checkpoint(source, to, config, &Layout::default(), Contents::ModelOnly)
}

/// Copies a checkpoint, with its optimizer state and its run, into the files that `config`'s layout
/// would write.
///
/// Any layout can load any checkpoint as it is. Resharding only lets each rank read fewer files.
pub fn reshard(source: &ModelSource, to: &Destination, config: &RunConfig) -> Result<()> {
    write_checkpoint(source, to, config, &config.parallel, Contents::WholeRun)
}

/// What is copied from a source that is a checkpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Contents {
    ModelOnly,
    /// The model, the optimizer's state, and all else that a resume needs.
    WholeRun,
}

fn write_checkpoint(
    source: &ModelSource,
    to: &Destination,
    config: &RunConfig,
    layout: &Layout,
    contents: Contents,
) -> Result<()> {
    let mut source = source.configured(config)?;
    if contents == Contents::ModelOnly {
        // The reference of preference tuning is part of the run.
        source.dpo = None;
    }
    let model = source.model();
    let mut load_rules = config.load_rules();
    load_rules.budget = load_rules.budget.for_each_side(&to.folder);
    source.check_base(load_rules.budget, None)?;
    let split_rules = layout.split_rules(model)?;
    let mut reader = WeightReader::open(model, source.weights(), &load_rules, config.run.seed)?;

    let mut manifest = Manifest::default();
    if contents == Contents::WholeRun
        && load_rules.initialize.is_empty()
        && !load_rules.grow_vocabulary
        && let Some(BaseSource {
            name,
            expected: Some(expected),
        }) = &source.base
    {
        manifest.base = Some(Base::new(name.clone(), expected.digest.clone()));
    }

    let mut params_by_path = HashMap::new();
    for param in model.params() {
        if manifest.base.is_some() && reader.is_in_last_store(param) {
            continue;
        }
        let rule = split_rules[param.index()].per_value;
        let record = TensorRecord::new(reader.dtype(param)?, param.shape(), rule);
        manifest.tensors.insert(param.path().to_owned(), record);
        params_by_path.insert(param.path(), param);
    }

    let mut attachments = source.files().clone();
    if contents == Contents::WholeRun
        && let Some(old) = reader.checkpoint()
    {
        manifest.metadata.clone_from(&old.manifest().metadata);
        add_optimizer_state(&mut manifest, old.manifest(), &params_by_path, &split_rules);
        add_run_attachments(&mut attachments, old)?;
    }
    let metadata = &mut manifest.metadata;
    metadata.extend(source.metadata(source.context_len));
    metadata.insert(LAYOUT.to_owned(), layout.to_string().into());

    let budget = load_rules.budget;
    let new = NewModel {
        format: ModelFormat::Checkpoint,
        small_files: attachments.keys().cloned().collect(),
        is_resumable: manifest.metadata.contains_key(RUN),
    };
    to.fill(source.inputs(), &new, budget, |folder| {
        let mut progress = ByteProgress::new("written", manifest.tensor_bytes());
        for rank in 0..layout.ranks() {
            let read_region = |name: &str, region: &Region, out: &mut [f32]| -> Result<()> {
                if let Some(param) = params_by_path.get(name) {
                    reader.read(param, region, out)?;
                } else if let Some(old) = reader.checkpoint() {
                    // A tensor that is no parameter is optimizer state.
                    old.read(name, region, out)?;
                }
                progress.add(out.len() * manifest.tensors[name].dtype.size());
                Ok(())
            };
            let written = write_shard(folder, &manifest, rank, budget, read_region)?;
            manifest.files.extend(written.files);
        }

        for (name, bytes) in &attachments {
            manifest.attach(folder, name, bytes)?;
        }
        Ok(manifest.commit(folder)?)
    })
}

/// Lists in `manifest` the optimizer state that `old` has for the model's parameters.
fn add_optimizer_state(
    manifest: &mut Manifest,
    old: &Manifest,
    params_by_path: &HashMap<&str, &Param>,
    split_rules: &[SplitRules],
) {
    for (name, state) in &old.tensors {
        let Some(param) = param_of_state(name).and_then(|path| params_by_path.get(path)) else {
            continue;
        };

        // State with a value for each weight, such as Adam's moments, is sharded like the weights.
        let rules = split_rules[param.index()];
        let rule = if state.shape == param.shape() {
            rules.per_value
        } else {
            rules.whole
        };
        let record = TensorRecord::new(state.dtype, state.shape.clone(), rule);
        manifest.tensors.insert(name.clone(), record);
    }
}

/// Adds the attachments of `old` that belong to its run. The model's own files come from the
/// source, whose tokenizer may have been replaced.
fn add_run_attachments(attachments: &mut Files, old: &Checkpoint) -> Result<()> {
    for name in old.manifest().attachment_names() {
        if !is_companion(name)
            && let Some(bytes) = old.attachment(name)?
        {
            attachments.insert(name.to_owned(), bytes.into());
        }
    }
    Ok(())
}
