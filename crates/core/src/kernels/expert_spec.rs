//! The arguments of the kernels of an expert layer.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::{Device, Int, TensorData};

/// Which rows of a matrix make up each row of a result.
#[derive(Clone)]
pub struct RowSources {
    /// `[result rows, per_row]` flattened. `-1` stands for a row of zeros.
    pub rows: Tensor<1, Int>,
    /// The number of sources of each result row.
    pub per_row: usize,
}

impl RowSources {
    pub(crate) fn new(rows: Vec<i32>, per_row: usize, device: &Device) -> Self {
        let len = rows.len();
        Self {
            rows: Tensor::from_data(TensorData::new(rows, [len]), device),
            per_row,
        }
    }

    pub(crate) fn result_rows(&self) -> usize {
        self.rows.dims()[0] / self.per_row
    }
}

/// Consecutive runs of a matrix's rows, one for each expert. A run may be empty, and rows may be
/// left over after the last.
#[derive(Clone, Debug)]
pub struct RowGroups(Arc<[Range<usize>]>);

impl RowGroups {
    /// Groups with these numbers of rows.
    pub(crate) fn of_sizes(sizes: impl IntoIterator<Item = usize>) -> Self {
        let mut groups = Vec::new();
        let mut start = 0;
        for size in sizes {
            groups.push(start..start + size);
            start += size;
        }
        Self(groups.into())
    }

    /// The rows of each group. There is at least one group.
    pub(crate) fn ranges(&self) -> &[Range<usize>] {
        &self.0
    }

    /// The first row that is in no group.
    pub(crate) fn end(&self) -> usize {
        self.0.last().map_or(0, |last| last.end)
    }
}
