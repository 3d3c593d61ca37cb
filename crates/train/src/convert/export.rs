//! A Hugging Face folder from any model.
//!
//! Most parameters are published as a tensor of their own. Some are *fused*: GPT-2, for example,
//! publishes its query, key and value weights side by side in one tensor. The writer asks for a
//! window of a published tensor at a time, and each parameter in that tensor fills its own places.
//! Stacked experts go the other way: each may become a tensor of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use ashloom_core::Param;
use ashloom_parallel::WeightReader;
use ashloom_store::{Dtype, Region, write_published};

use super::destination::Destination;
use super::settings::small_files;
use crate::model_files::CONFIG_FILE;
use crate::outputs::model_folder::{ModelFormat, NewModel, record_in_index};
use crate::progress::ByteProgress;
use crate::{Error, ModelSource, Result, RunConfig};

/// The least magnitude that rounds to infinity in f16.
const F16_OVERFLOW: f32 = 65_520.0;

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
}

impl Default for Export {
    fn default() -> Self {
        Self {
            dtype: None,
            shard_bytes: 4 << 30,
            fuse_experts: false,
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
    let rules = config.load_rules();
    let mut reader = WeightReader::open(source.model(), source.weights(), &rules, config.run.seed)?;

    // The type and shape of each published tensor, and what it holds.
    let forms = source.model().published_forms();
    let mut tensors = BTreeMap::new();
    let mut contents: BTreeMap<String, Vec<Content>> = BTreeMap::new();
    for param in source.model().params() {
        let dtype = match options.dtype.or(source.published_dtype) {
            Some(dtype) => dtype,
            None => reader.dtype(param)?,
        };
        let mut publish = |name: String, shape, expert| {
            tensors.insert(name.clone(), (dtype, shape));
            contents
                .entry(name)
                .or_default()
                .push(Content { param, expert });
        };

        let (name, shape) = param.published_as();
        match param.experts() {
            _ if options.fuse_experts || forms.are_experts_stacked => {
                publish(name.to_owned(), shape, None)
            }
            None => publish(forms.respelled(name), shape, None),
            Some(experts) => {
                for expert in 0..experts {
                    publish(
                        forms.name_of_expert(param, expert),
                        param.of_one_expert().shape(),
                        Some(expert),
                    );
                }
            }
        }
    }

    let total_bytes = tensors.values().map(tensor_bytes).sum();
    let largest_tensor = tensors.values().max_by_key(|tensor| tensor_bytes(tensor));
    let model_dtype = largest_tensor.map_or(Dtype::F32, |(dtype, _)| *dtype);

    let small_files = small_files(&source, model_dtype)?;
    let new = NewModel {
        format: ModelFormat::HuggingFace,
        small_files: small_files.keys().cloned().collect(),
        is_resumable: false,
    };
    to.fill(&source, &new, rules.budget, |folder| {
        let mut progress = ByteProgress::new("written", total_bytes);
        let mut scratch = Vec::new();
        let read_region = |name: &str, region: &Region, out: &mut [f32]| -> Result<()> {
            for content in &contents[name] {
                content.read(&mut reader, region.window(), out, &mut scratch)?;
            }
            let (dtype, _) = tensors[name];
            check_fits_dtype(name, dtype, out)?;
            progress.add(out.len() * dtype.size());
            Ok(())
        };
        write_published(
            folder,
            &tensors,
            options.shard_bytes,
            rules.budget,
            read_region,
        )?;

        record_in_index(folder, &small_files)?;

        // The configuration comes last, because it marks the folder as a model.
        let mut in_order: Vec<_> = small_files.iter().collect();
        in_order.sort_by_key(|(name, _)| *name == CONFIG_FILE);
        for (name, bytes) in in_order {
            folder.join(name).replace(bytes)?;
        }
        Ok(())
    })
}

/// A parameter in a published tensor, or one of its experts.
struct Content<'a> {
    param: &'a Param,
    expert: Option<usize>,
}

impl Content<'_> {
    /// Fills its places in `out`, which is a `window` of the flattened published tensor.
    fn read(
        &self,
        reader: &mut WeightReader,
        window: Range<usize>,
        out: &mut [f32],
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        let Some(expert) = self.expert else {
            return read_into_published(reader, self.param, window, out, scratch);
        };
        let mut ranges = Region::whole(&self.param.shape()).ranges().to_vec();
        ranges[0] = expert..expert + 1;
        Ok(reader.read(self.param, &Region::new(ranges).narrow(window), out)?)
    }
}

fn tensor_bytes((dtype, shape): &(Dtype, Vec<usize>)) -> u64 {
    (dtype.size() * shape.iter().product::<usize>()) as u64
}

fn check_fits_dtype(name: &str, dtype: Dtype, values: &[f32]) -> Result<()> {
    if dtype == Dtype::F16 && values.iter().any(|value| value.abs() >= F16_OVERFLOW) {
        return Err(Error::Input(format!(
            "`{name}` has values too large for f16; export with --dtype bf16 or f32"
        )));
    }
    Ok(())
}

/// Fills the places of `param` in `out`, which is a `window` of the flattened published tensor that
/// holds the parameter.
fn read_into_published(
    reader: &mut WeightReader,
    param: &Param,
    window: Range<usize>,
    out: &mut [f32],
    scratch: &mut Vec<f32>,
) -> Result<()> {
    let shape = param.shape();
    let whole = Region::whole(&shape);
    let Some(fused) = param.fused() else {
        return Ok(reader.read(param, &whole.narrow(window), out)?);
    };

    let inner_len: usize = shape[fused.dim + 1..].iter().product();
    let columns = FusedColumns {
        published_width: fused.total * inner_len,
        start: fused.offset * inner_len,
        width: shape[fused.dim] * inner_len,
    };

    // The parameter's values within the window are contiguous in the parameter itself.
    let wanted = columns.values_before(window.start)..columns.values_before(window.end);
    scratch.resize(wanted.len(), 0.0);
    reader.read(param, &whole.narrow(wanted.clone()), scratch)?;

    // Copy them to their places, up to the end of a row at a time.
    let mut index = wanted.start;
    while index < wanted.end {
        let left_in_row = columns.width - index % columns.width;
        let len = left_in_row.min(wanted.end - index);
        let from = index - wanted.start;
        let to = columns.published_index(index) - window.start;
        out[to..to + len].copy_from_slice(&scratch[from..from + len]);
        index += len;
    }
    Ok(())
}

/// Where a fused parameter lies in its published tensor.
///
/// Both are seen as matrices, with the dimensions before the fused one flattened into rows and the
/// others into columns. The parameter is then `published[:, start..start + width]`.
struct FusedColumns {
    published_width: usize,
    start: usize,
    width: usize,
}

impl FusedColumns {
    /// How many of the parameter's values come before a flat index of the published tensor.
    fn values_before(&self, published_index: usize) -> usize {
        let row = published_index / self.published_width;
        let column = published_index % self.published_width;
        row * self.width + column.saturating_sub(self.start).min(self.width)
    }

    /// The flat index in the published tensor of the parameter's value at a flat `index`.
    fn published_index(&self, index: usize) -> usize {
        let row = index / self.width;
        let column = index % self.width;
        row * self.published_width + self.start + column
    }
}
