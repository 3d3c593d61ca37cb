//! Where a published tensor lies in its file.

use std::ops::Range;

pub(super) struct StoredTensor {
    /// The values, in row-major order.
    pub bytes: Range<u64>,
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
}
