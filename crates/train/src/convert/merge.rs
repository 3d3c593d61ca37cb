//! Weights with their adapters merged in, a window at a time.
//!
//! ```text
//! W + scale · B · A
//! ```
//!
//! Only the two factors of one layer are in memory, besides the window.

use std::collections::BTreeMap;

use ashloom_core::Param;
use ashloom_core::adapter::Adapter;
use ashloom_parallel::WeightReader;
use ashloom_store::Region;

use crate::Result;

pub(super) struct MergingReader<'a> {
    reader: WeightReader,
    /// The adapters to merge, by the index of their weights.
    adapters: BTreeMap<usize, &'a Adapter>,
    /// The factors of the published tensor that is being read, which may fuse several weights.
    factors: BTreeMap<usize, Factors>,
    layer: String,
}

/// A weight's update as it is stored, `left · right`.
struct Factors {
    /// `[rows, rank]`, times the scale.
    left: Vec<f32>,
    /// `[rank, columns]`.
    right: Vec<f32>,
}

impl<'a> MergingReader<'a> {
    pub(super) fn new(reader: WeightReader, adapters: BTreeMap<usize, &'a Adapter>) -> Self {
        Self {
            reader,
            adapters,
            factors: BTreeMap::new(),
            layer: String::new(),
        }
    }

    /// Fills `out` with a region of `param`. For a weight with an adapter, that must be a window of all of it.
    pub(super) fn read(&mut self, param: &Param, region: &Region, out: &mut [f32]) -> Result<()> {
        self.reader.read(param, region, out)?;
        let Some(&adapter) = self.adapters.get(&param.index()) else {
            return Ok(());
        };

        let (layer, _) = param.published_as();
        if self.layer != layer {
            layer.clone_into(&mut self.layer);
            self.factors.clear();
        }
        if !self.factors.contains_key(&param.index()) {
            let factors = self.read_factors(param, adapter)?;
            self.factors.insert(param.index(), factors);
        }

        let Factors { left, right } = &self.factors[&param.index()];
        let columns = param.shape()[1];
        let rank = adapter.spec.rank;
        let mut index = region.window().start;
        let mut rest = out;
        while !rest.is_empty() {
            let row = index / columns;
            let column = index % columns;
            let of_row;
            (of_row, rest) = rest.split_at_mut(rest.len().min(columns - column));
            for (&factor, right_row) in left[row * rank..][..rank].iter().zip(right.chunks(columns))
            {
                for (value, &other) in of_row.iter_mut().zip(&right_row[column..]) {
                    *value += factor * other;
                }
            }
            index += of_row.len();
        }
        Ok(())
    }

    fn read_factors(&mut self, weight: &Param, adapter: &Adapter) -> Result<Factors> {
        let a = self.read_whole(&adapter.a)?;
        let b = self.read_whole(&adapter.b)?;
        let rank = adapter.spec.rank;
        let (mut left, right) = match weight.is_input_first() {
            true => (transposed(&a, a.len() / rank), transposed(&b, rank)),
            false => (b, a),
        };
        for value in &mut left {
            *value *= adapter.spec.scale;
        }
        Ok(Factors { left, right })
    }

    fn read_whole(&mut self, param: &Param) -> Result<Vec<f32>> {
        let mut values = vec![0.0; param.count()];
        self.reader
            .read(param, &Region::whole(&param.shape()), &mut values)?;
        Ok(values)
    }
}

fn transposed(matrix: &[f32], row_len: usize) -> Vec<f32> {
    let column = |first: usize| matrix[first..].iter().copied().step_by(row_len);
    (0..row_len).flat_map(column).collect()
}
