//! The tensors of an export, and which parameters fill them.
//!
//! Most parameters are published as a tensor of their own. Some are *fused*: GPT-2, for example,
//! publishes its query, key and value weights side by side in one tensor. The writer asks for a
//! window of a published tensor at a time, and each parameter in that tensor fills its own places.
//! Stacked experts go the other way: each may become a tensor of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use ashloom_core::Param;
use ashloom_store::{Dtype, Region};

use super::merge::MergingReader;
use crate::progress::ByteProgress;
use crate::{Error, Result};

/// The least magnitude that rounds to infinity in f16.
const F16_OVERFLOW: f32 = 65_520.0;

#[derive(Default)]
pub(super) struct Tensors<'a> {
    /// The type and shape of each, by name.
    pub specs: BTreeMap<String, (Dtype, Vec<usize>)>,
    contents: BTreeMap<String, Vec<Content<'a>>>,
}

impl<'a> Tensors<'a> {
    /// Puts `param`, or one `expert` of it, into the tensor `name`.
    pub(super) fn add(
        &mut self,
        name: String,
        dtype: Dtype,
        param: &'a Param,
        expert: Option<usize>,
    ) {
        let shape = match expert {
            Some(_) => param.of_one_expert().shape(),
            None => param.published_as().1,
        };
        self.specs.insert(name.clone(), (dtype, shape));
        self.contents
            .entry(name)
            .or_default()
            .push(Content { param, expert });
    }

    /// The type of the largest tensor.
    pub(super) fn main_dtype(&self) -> Dtype {
        let largest = self
            .specs
            .values()
            .max_by_key(|tensor| tensor_bytes(tensor));
        largest.map_or(Dtype::F32, |(dtype, _)| *dtype)
    }

    /// What a writer calls for each window of each tensor. It shows the progress.
    pub(super) fn source(
        &self,
        mut reader: MergingReader<'a>,
    ) -> impl FnMut(&str, &Region, &mut [f32]) -> Result<()> {
        let mut progress =
            ByteProgress::new("written", self.specs.values().map(tensor_bytes).sum());
        let mut scratch = Vec::new();
        move |name, region, out| {
            for content in &self.contents[name] {
                content.read(&mut reader, region.window(), out, &mut scratch)?;
            }
            let (dtype, _) = self.specs[name];
            check_fits_dtype(name, dtype, out)?;
            progress.add(out.len() * dtype.size());
            Ok(())
        }
    }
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
        reader: &mut MergingReader,
        window: Range<usize>,
        out: &mut [f32],
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        let Some(expert) = self.expert else {
            return read_into_published(reader, self.param, window, out, scratch);
        };
        let mut ranges = Region::whole(&self.param.shape()).ranges().to_vec();
        ranges[0] = expert..expert + 1;
        reader.read(self.param, &Region::new(ranges).narrow(window), out)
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
    reader: &mut MergingReader,
    param: &Param,
    window: Range<usize>,
    out: &mut [f32],
    scratch: &mut Vec<f32>,
) -> Result<()> {
    let shape = param.shape();
    let whole = Region::whole(&shape);
    let Some(fused) = param.fused() else {
        return reader.read(param, &whole.narrow(window), out);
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
