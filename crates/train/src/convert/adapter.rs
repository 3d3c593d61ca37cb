//! A folder that PEFT loads on top of the base.
//!
//! It holds the adapters' factors, and every other weight that differs from the base's.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::Param;
use ashloom_parallel::WeightReader;
use ashloom_store::published_names::{ADAPTER_CONFIG_FILE, ADAPTER_FILES};
use ashloom_store::{Budget, Dtype, write_single_file};

use super::destination::Destination;
use super::merge::MergingReader;
use super::settings::small_files;
use super::tensors::Tensors;
use crate::hub::HubName;
use crate::lora::PeftConfig;
use crate::model_files::{TOKENIZER_FILES, put_json};
use crate::outputs::model_folder::{ADAPTER_LIST, ModelFormat, NewModel, write_small_files};
use crate::progress::say;
use crate::{Error, ModelSource, Result};

/// PEFT wraps a model twice.
const PREFIX: &str = "base_model.model.";

pub(super) fn export_adapter(
    source: &ModelSource,
    reader: WeightReader,
    to: &Destination,
    budget: Budget,
    dtype: Option<Dtype>,
) -> Result<()> {
    let Some(adapters) = &source.adapters else {
        return Err(Error::Input(
            "the model has no adapters; leave out --adapter, or give a run with --lora-rank".into(),
        ));
    };
    let model = source.model();
    let differs_from_base = |param: &Param| match source.base {
        Some(_) => !reader.is_in_last_store(param),
        None => param.is_adapter() || adapters.whole.contains(param.path()),
    };
    // A fused tensor is written whole.
    let differing: BTreeSet<&str> = model
        .params()
        .iter()
        .filter(|param| differs_from_base(param))
        .map(|param| param.published_as().0)
        .collect();
    let module_of = |name: &str| {
        name.rsplit_once('.')
            .map_or("", |(module, _)| module)
            .to_owned()
    };
    let own_params = || model.params().iter().filter(|param| !param.is_adapter());
    let unchanged_modules: BTreeSet<String> = own_params()
        .map(|param| param.published_as().0)
        .filter(|name| !differing.contains(name))
        .map(module_of)
        .collect();

    let mut tensors = Tensors::default();
    let mut modules_to_save = BTreeSet::new();
    let mut has_own_biases = false;
    for param in model.params() {
        let (name, _) = param.published_as();
        if !differing.contains(name) {
            continue;
        }
        let dtype = dtype.map_or_else(|| reader.dtype(param), Ok)?;
        // PEFT has a tied output layer as a module of its own.
        let is_param = |name: &str| own_params().any(|param| param.path() == name);
        let copies = model.published_forms().copies.iter();
        let copies = copies
            .filter(|(copy, path)| path == param.path() && !is_param(copy))
            .map(|(copy, _)| copy.as_str());

        for name in [name].into_iter().chain(copies) {
            let module = module_of(name);
            let is_adapted = adapters.layers.contains_key(&module);
            let stored_name = if is_adapted {
                format!("{PREFIX}{module}.base_layer{}", &name[module.len()..])
            } else {
                format!("{PREFIX}{name}")
            };
            tensors.add(stored_name, dtype, param, None);

            // PEFT loads any other tensor over the base's, and leaves it frozen.
            if !adapters.whole.contains(param.path()) {
                continue;
            }
            let is_within = |layer: &String| layer.starts_with(&format!("{module}."));
            if is_adapted
                || unchanged_modules.contains(&module)
                || adapters.layers.keys().any(is_within)
            {
                has_own_biases |= name.ends_with("bias");
            } else {
                modules_to_save.insert(module);
            }
        }
    }

    let base_name = source.base_name();
    if base_name.is_none() {
        say(
            "warning: these adapters were not trained on a stored model, so the folder names no base",
        );
    }
    let base = base_name.as_deref().map(|name| match name.split_once('@') {
        Some((repository, commit)) if HubName::unless_local(name).is_some() => {
            (repository, Some(commit))
        }
        _ => (name, None),
    });
    let mut small_files = small_files(source, tensors.main_dtype())?;
    small_files.retain(|name, _| TOKENIZER_FILES.contains(&name.as_str()));
    let config = PeftConfig::of(adapters, model, base, &modules_to_save, has_own_biases);
    put_json(&mut small_files, ADAPTER_CONFIG_FILE, &config);

    let new = NewModel {
        format: ModelFormat::Adapter,
        small_files: small_files.keys().cloned().collect(),
        is_resumable: false,
    };
    to.fill(source.inputs(), &new, budget, |folder| {
        folder.create_folder()?;
        let read_region = tensors.source(MergingReader::new(reader, BTreeMap::new()));
        write_single_file(
            folder.join(ADAPTER_FILES[0]),
            &tensors.specs,
            budget,
            read_region,
        )?;
        folder.join(ADAPTER_LIST).replace(b"{}")?;
        write_small_files(folder, ADAPTER_LIST, &small_files)
    })
}
