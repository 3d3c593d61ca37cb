//! One layer's low-rank adapter. `adapter.rs` adds such adapters to a model.

use crate::Param;

/// The settings of one layer's adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterSpec {
    /// The inner dimension of the two factors.
    pub rank: usize,
    /// Multiplies their product.
    pub scale: f32,
    /// The rate of dropout on the adapter's input.
    pub dropout: f64,
}

/// The adapter of one weight.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// `[rank, input]`.
    pub a: Param,
    /// `[output, rank]`.
    pub b: Param,
    /// Its settings.
    pub spec: AdapterSpec,
}
