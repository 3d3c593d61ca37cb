//! The arguments of the kernels of linear attention: the short convolution and the delta rule.

use burn::Tensor;
use burn::tensor::Int;

/// A causal convolution of each channel on its own. Its input is `[batch, history + seq, channels]`,
/// and its output `[batch, seq, channels]`.
#[derive(Clone)]
pub struct ShortConvSpec {
    /// `[channels, taps]` in `f32`. The last tap multiplies a token itself.
    pub weight: Tensor<2>,
    /// `[batch, seq]`: how many tokens of its own document come before each token. The input has
    /// all of those that the taps reach.
    pub positions: Tensor<2, Int>,
}

/// The gradients of a short convolution.
pub struct ShortConvGradients {
    /// Shaped like the input, with its history.
    pub input: Tensor<3>,
    /// Flat and in `f32`.
    pub weight: Tensor<1>,
}

/// The inputs of the gated delta rule, or their gradients.
#[derive(Clone)]
pub struct DeltaInputs<T = Tensor<3>> {
    /// `[batch, seq, key_heads * key_dim]`.
    pub q: T,
    /// `[batch, seq, key_heads * key_dim]`.
    pub k: T,
    /// `[batch, seq, heads * value_dim]`.
    pub v: T,
    /// `[batch, seq, heads]` in `f32`.
    pub log_decay: T,
    /// `[batch, seq, heads]` in `f32`.
    pub beta: T,
}

impl<T> From<[T; 5]> for DeltaInputs<T> {
    fn from([q, k, v, log_decay, beta]: [T; 5]) -> Self {
        Self {
            q,
            k,
            v,
            log_decay,
            beta,
        }
    }
}

impl<T> DeltaInputs<T> {
    pub(crate) fn into_array(self) -> [T; 5] {
        [self.q, self.k, self.v, self.log_decay, self.beta]
    }

    pub(crate) fn map<U>(self, map: impl FnMut(T) -> U) -> DeltaInputs<U> {
        self.into_array().map(map).into()
    }
}

/// The sizes of one call of the delta rule.
#[derive(Clone, Copy)]
pub(crate) struct DeltaShape {
    pub batch: usize,
    pub seq: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaShape {
    pub(crate) fn of(inputs: &DeltaInputs, key_dim: usize) -> Self {
        let [batch, seq, heads] = inputs.beta.dims();
        Self {
            batch,
            seq,
            heads,
            key_heads: inputs.k.dims()[2] / key_dim,
            key_dim,
            value_dim: inputs.v.dims()[2] / heads,
        }
    }
}

/// The results of the delta rule.
pub struct DeltaOutput {
    /// Shaped like the values.
    pub output: Tensor<3>,
    /// The states after the last token, `[batch * heads, key_dim, value_dim]` in `f32`.
    pub state: Tensor<3>,
}
