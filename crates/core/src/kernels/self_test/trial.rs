//! The inputs of a self-test, which are the same on every device.

use ashloom_kernels::{DropoutMask, Key};
use burn::Tensor;
use burn::tensor::{DType, Device, Int, TensorData};

use crate::host;
use crate::kernels::interface::Kernels;
use crate::kernels::spec::DropoutSpec;

/// The sizes of a test's tensors.
#[derive(Clone, Copy, Debug)]
pub(in crate::kernels) struct Sizes {
    pub batch: usize,
    pub seq: usize,
    /// Of hidden states.
    pub width: usize,
    /// Of tables, logits and products.
    pub vocab: usize,
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub head_dim: usize,
    /// Keys before the first query's.
    pub cached: usize,
    pub window: usize,
    /// The tokens in each document of the second sequence.
    pub document_len: usize,
    pub attention_dropout: bool,
    /// Whether attention has a soft cap, a bias and sinks.
    pub has_score_terms: bool,
    /// How many later tokens a query sees.
    pub lookahead: usize,
}

impl Sizes {
    /// Small, but more than one tile of every kernel.
    pub(in crate::kernels) fn at_start(head_dim: Option<usize>) -> Self {
        Self {
            batch: 2,
            seq: 72,
            width: 72,
            vocab: 88,
            kv_heads: 1,
            group: 2,
            head_dim: head_dim.unwrap_or(64),
            cached: 0,
            window: 68,
            document_len: 40,
            attention_dropout: false,
            has_score_terms: false,
            lookahead: 0,
        }
    }

    pub(super) fn tokens(self) -> usize {
        self.batch * self.seq
    }
}

/// Runs kernels on inputs that depend only on their names, and collects the results.
pub(super) struct Trial<'a> {
    pub kernels: &'a dyn Kernels,
    pub device: &'a Device,
    pub sizes: Sizes,
    pub results: Vec<(&'static str, Tensor<1>)>,
}

impl Trial<'_> {
    pub(super) fn tensor<const D: usize>(
        &self,
        shape: [usize; D],
        dtype: DType,
        value: impl Fn(usize) -> f32,
    ) -> Tensor<D> {
        let values = host::flat((0..shape.iter().product()).map(value).collect());
        host::send_to(host::cast(values, dtype), self.device.clone()).reshape(shape)
    }

    pub(super) fn normal<const D: usize>(
        &self,
        name: &str,
        shape: [usize; D],
        dtype: DType,
    ) -> Tensor<D> {
        let key = Key::new(0).named(name);
        self.tensor(shape, dtype, |at| key.at(at as u64).normal())
    }

    pub(super) fn hidden(&self, name: &str, dtype: DType) -> Tensor<3> {
        self.normal(
            name,
            [self.sizes.batch, self.sizes.seq, self.sizes.width],
            dtype,
        )
    }

    pub(super) fn ints(&self, len: usize, value: impl Fn(usize) -> i32) -> Tensor<1, Int> {
        Tensor::from_data(
            TensorData::new((0..len).map(value).collect(), [len]),
            self.device,
        )
    }

    /// For each token, a number from `-1` up to `end - 1`.
    pub(super) fn ids(&self, end: usize) -> Tensor<1, Int> {
        self.ints(self.sizes.tokens(), |token| {
            (Key::new(token as u64).bits() % (end as u64 + 1)) as i32 - 1
        })
    }

    pub(super) fn dropout_spec(&self, rows: usize, first_column: usize) -> DropoutSpec {
        let row_keys = self.ints(2 * rows, |half| Key::new(half as u64).bits() as i32);
        DropoutSpec {
            mask: DropoutMask::new(0.3),
            row_keys,
            first_column,
        }
    }

    pub(super) fn keep<const D: usize>(&mut self, name: &'static str, result: Tensor<D>) {
        self.results.push((name, host::flatten(result)));
    }
}
