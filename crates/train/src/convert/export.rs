//! A Hugging Face folder from any model.

use ashloom_parallel::WeightReader;
use ashloom_store::published_names::INDEX;
use ashloom_store::{Dtype, write_published};

use super::adapter::export_adapter;
use super::destination::Destination;
use super::merge::MergingReader;
use super::settings::small_files;
use super::tensors::Tensors;
use crate::outputs::model_folder::{ModelFormat, NewModel, write_small_files};
use crate::{ModelSource, Result, RunConfig};

/// The options of [`export`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Export {
    /// The weights' type; by default as the model was published, or else as they are stored.
    pub dtype: Option<Dtype>,
    /// The most bytes in a file, unless one tensor has more.
    #[doc(alias = "max_shard_size")]
    pub shard_bytes: u64,
    /// Whether a layer's experts are stacked in two tensors, as transformers 5 has them in memory.
    /// By default each expert has its own tensors, which every version reads.
    pub fuse_experts: bool,
    /// Whether to write only the model's adapters, as a folder for PEFT. By default they are merged into the weights.
    pub adapter: bool,
}

impl Default for Export {
    fn default() -> Self {
        Self {
            dtype: None,
            shard_bytes: 4 << 30,
            fuse_experts: false,
            adapter: false,
        }
    }
}

/// Writes a folder that transformers loads as it is.
///
/// The folder has the weights, their index, the configuration with all its keys, and the tokenizer
/// files, chat template and generation settings that the model came with.
#[doc(alias = "save_pretrained")]
pub fn export(
    source: &ModelSource,
    to: &Destination,
    config: &RunConfig,
    options: &Export,
) -> Result<()> {
    let source = source.configured(config)?;
    let model = source.model();
    let rules = config.load_rules();
    source.check_base(rules.budget, None)?;
    let reader = WeightReader::open(model, source.weights(), &rules, config.run.seed)?;
    if options.adapter {
        return export_adapter(&source, reader, to, rules.budget, options.dtype);
    }

    let forms = model.published_forms();
    let mut tensors = Tensors::default();
    for param in model.params().iter().filter(|param| !param.is_adapter()) {
        let dtype = match options.dtype.or(source.published_dtype) {
            Some(dtype) => dtype,
            None => reader.dtype(param)?,
        };
        let (name, _) = param.published_as();
        match param.experts() {
            _ if options.fuse_experts || forms.are_experts_stacked => {
                tensors.add(name.to_owned(), dtype, param, None)
            }
            None => tensors.add(forms.respelled(name), dtype, param, None),
            Some(experts) => {
                for expert in 0..experts {
                    tensors.add(
                        forms.name_of_expert(param, expert),
                        dtype,
                        param,
                        Some(expert),
                    );
                }
            }
        }
    }

    let small_files = small_files(&source, tensors.main_dtype())?;
    let new = NewModel {
        format: ModelFormat::HuggingFace,
        small_files: small_files.keys().cloned().collect(),
        is_resumable: false,
    };
    to.fill(source.inputs(), &new, rules.budget, |folder| {
        let read_region = tensors.source(MergingReader::new(reader, model.adapters()));
        write_published(
            folder,
            &tensors.specs,
            options.shard_bytes,
            rules.budget,
            read_region,
        )?;
        write_small_files(folder, INDEX, &small_files)
    })
}
