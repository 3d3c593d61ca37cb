//! A Hugging Face folder from any model.

use std::collections::BTreeMap;
use std::ops::Range;

use ashloom_core::Param;
use ashloom_parallel::WeightReader;
use ashloom_store::{Dtype, Region, write_published};

use super::{ByteProgress, Destination};
use crate::source::CONFIG_FILE;
use crate::{Error, ModelSource, Result, RunConfig};

/// The least magnitude that rounds to infinity in f16.
const BEYOND_F16: f32 = 65_520.0;

/// How weights are exported.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Export {
    /// Their type; by default as the model was published, or else as they are stored.
    pub dtype: Option<Dtype>,
    /// The most bytes in a file, unless one tensor has more.
    pub shard_bytes: u64,
}

impl Default for Export {
    fn default() -> Self {
        Self {
            dtype: None,
            shard_bytes: 4 << 30,
        }
    }
}

/// Writes a folder that transformers loads as it is: the weights, their index, the configuration with all its keys,
/// and the tokenizer files, chat template and generation settings that the model came with.
pub fn export(
    source: &ModelSource,
    to: &Destination,
    config: &RunConfig,
    options: &Export,
) -> Result<()> {
    let (source, rules) = (&source.configured(config)?, config.load_rules());
    let mut reader = WeightReader::open(source.model(), source.weights(), &rules, config.run.seed)?;
    let (mut tensors, mut parts) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for param in source.model().params() {
        let (name, shape) = param.published_as();
        let dtype = options
            .dtype
            .or(source.published_dtype)
            .map_or_else(|| reader.dtype(param), Ok)?;
        tensors.insert(name.to_owned(), (dtype, shape));
        parts.entry(name).or_default().push(param);
    }
    let bytes_of = |(dtype, shape): &(Dtype, Vec<usize>)| {
        (dtype.size() * shape.iter().product::<usize>()) as u64
    };

    to.fill(source, rules.budget, |folder| {
        let (mut progress, mut scratch) = (
            ByteProgress::new("written", tensors.values().map(bytes_of).sum()),
            Vec::new(),
        );
        write_published(
            folder,
            &tensors,
            options.shard_bytes,
            rules.budget,
            |name, region, out| {
                parts[name].iter().try_for_each(|param| {
                    read_into_published(&mut reader, param, region.window(), out, &mut scratch)
                })?;
                if tensors[name].0 == Dtype::F16
                    && out.iter().any(|value| value.abs() >= BEYOND_F16)
                {
                    return Err(Error::Input(format!(
                        "`{name}` has values too large for f16; export with --dtype bf16 or f32"
                    )));
                }
                progress.add(out.len() * tensors[name].0.size());
                Ok(())
            },
        )?;
        let generated = source
            .tokenizer()
            .map(|tokenizer| tokenizer.files_for_export())
            .unwrap_or_default();
        generated
            .iter()
            .chain(source.files())
            .try_for_each(|(name, bytes)| folder.join(name).replace(bytes))?;

        let mut published = source.config().clone();
        let dtype = tensors
            .values()
            .max_by_key(|tensor| bytes_of(tensor))
            .map_or(Dtype::F32, |(dtype, _)| *dtype);
        // transformers 5 renamed `torch_dtype`, and reads either.
        for key in ["dtype", "torch_dtype"]
            .into_iter()
            .filter(|&key| key == "dtype" || source.config().get(key).is_some())
        {
            published[key] = match dtype {
                Dtype::F16 => "float16",
                Dtype::Bf16 => "bfloat16",
                _ => "float32",
            }
            .into();
        }
        Ok(folder
            .join(CONFIG_FILE)
            .replace(format!("{published:#}\n").as_bytes())?)
    })
}

/// Fills the places of `param` in a `window` of the published tensor that holds it.
fn read_into_published(
    reader: &mut WeightReader,
    param: &Param,
    window: Range<usize>,
    out: &mut [f32],
    scratch: &mut Vec<f32>,
) -> Result<()> {
    let (shape, whole) = (param.shape(), Region::whole(&param.shape()));
    let Some(fused) = param.fused() else {
        return Ok(reader.read(param, &whole.narrow(window), out)?);
    };
    // The published tensor is rows of `row` values, of which the parameter has `own` from `offset` on.
    let [row, own, offset] = [fused.total, shape[fused.dim], fused.offset]
        .map(|len| len * shape[fused.dim + 1..].iter().product::<usize>());
    let own_before = |at: usize| at / row * own + (at % row).saturating_sub(offset).min(own);
    let wanted = own_before(window.start)..own_before(window.end);
    scratch.resize(wanted.len(), 0.0);
    reader.read(param, &whole.narrow(wanted.clone()), scratch)?;

    let (mut at, mut values) = (wanted.start, scratch.as_slice());
    while let Some(run) = values
        .split_off(..values.len().min(own - at % own))
        .filter(|run| !run.is_empty())
    {
        out[at / own * row + offset + at % own - window.start..][..run.len()].copy_from_slice(run);
        at += run.len();
    }
    Ok(())
}
