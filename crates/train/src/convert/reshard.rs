//! A new checkpoint from any model, cut as a layout's ranks would write it.

use std::collections::HashMap;

use ashloom_parallel::{LAYOUT, Layout, WeightReader, param_of_state};
use ashloom_store::{Manifest, TensorRecord, write_shard};

use super::{ByteProgress, Destination};
use crate::{Error, ModelSource, Result, RunConfig};

/// Writes a model's weights, configuration and tokenizer as a checkpoint. Weights keep the type that they are stored in.
pub fn import(source: &ModelSource, to: &Destination, config: &RunConfig) -> Result<()> {
    rewrite(source, to, config, &Layout::default(), false)
}

/// Copies a checkpoint, with its optimizer state and its run, into the files that `config`'s layout would write.
///
/// Any layout loads any checkpoint, so this is never needed for that; it lets each rank read fewer files.
pub fn reshard(source: &ModelSource, to: &Destination, config: &RunConfig) -> Result<()> {
    rewrite(source, to, config, &config.parallel, true)
}

fn rewrite(
    source: &ModelSource,
    to: &Destination,
    config: &RunConfig,
    layout: &Layout,
    keeps_run: bool,
) -> Result<()> {
    let (source, load_rules) = (&source.configured(config)?, config.load_rules());
    let (model, budget) = (source.model(), load_rules.budget);
    let (rules, mut reader) = (
        layout.split_rules(model)?,
        WeightReader::open(model, source.weights(), &load_rules, config.run.seed)?,
    );
    let params: HashMap<_, _> = model
        .params()
        .iter()
        .map(|param| (param.path(), param))
        .collect();

    let (mut manifest, mut files) = (Manifest::default(), source.files().clone());
    for param in model.params() {
        manifest.tensors.insert(
            param.path().to_owned(),
            TensorRecord::new(
                reader.dtype(param)?,
                param.shape(),
                rules[param.index()].per_value,
            ),
        );
    }
    if let Some(old) = reader.checkpoint().filter(|_| keeps_run) {
        manifest.metadata.clone_from(&old.manifest().metadata);
        for (name, state) in &old.manifest().tensors {
            let Some(param) = param_of_state(name).and_then(|path| params.get(path)) else {
                continue;
            };
            let rule = if state.shape == param.shape() {
                rules[param.index()].per_value
            } else {
                rules[param.index()].whole
            };
            manifest.tensors.insert(
                name.clone(),
                TensorRecord::new(state.dtype, state.shape.clone(), rule),
            );
        }
        for name in old
            .manifest()
            .attachment_names()
            .filter(|name| !ModelSource::is_companion(name))
        {
            files.extend(
                old.attachment(name)?
                    .map(|bytes| (name.to_owned(), bytes.into())),
            );
        }
    }
    manifest
        .metadata
        .extend(source.metadata(source.context_len));
    manifest
        .metadata
        .insert(LAYOUT.to_owned(), layout.to_string().into());

    to.fill(source, budget, |folder| {
        let mut progress = ByteProgress::new("written", manifest.tensor_bytes());
        for writer in 0..layout.ranks() {
            let written = write_shard(folder, &manifest, writer, budget, |name, region, out| {
                match (params.get(name), reader.checkpoint()) {
                    (None, Some(old)) => old.read(name, region, out)?,
                    (param, _) => param
                        .into_iter()
                        .try_for_each(|param| reader.read(param, region, out))?,
                }
                progress.add(out.len() * manifest.tensors[name].dtype.size());
                Ok::<_, Error>(())
            })?;
            manifest.files.extend(written.files);
        }
        files
            .iter()
            .try_for_each(|(name, bytes)| manifest.attach(folder, name, bytes))?;
        Ok(manifest.commit(folder)?)
    })
}
