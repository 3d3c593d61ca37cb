//! The arguments and results of kernels.

use std::fmt;
use std::ops::Range;

pub use ashloom_kernels::RopeLayout;
use ashloom_kernels::{AdamWStep, Cpu, DropoutMask};
use burn::Tensor;
use burn::tensor::{DType, Int};
use serde::{Deserialize, Serialize};

use super::bf16_bits::Bf16Bits;
use crate::host;

/// The type of the values that are multiplied, and of those kept for the backward pass.
///
/// Sums, stored weights, their gradients and optimizer state are `f32` under either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// 32-bit floats.
    #[default]
    F32,
    /// 16-bit floats with the range of `f32`.
    Bf16,
}

impl Precision {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::F32 { "f32" } else { "bf16" })
    }
}

/// An activation that is saved for the backward pass.
#[derive(Clone)]
pub enum SavedTensor {
    /// The tensor itself.
    Tensor(Tensor<3>),
    /// A CPU tensor, rounded to bf16.
    Rounded {
        /// The kernels that widen it again.
        cpu: Cpu,
        /// The values, in bf16.
        tensor: Tensor<3>,
    },
}

impl SavedTensor {
    pub(crate) fn restore(self) -> Tensor<3> {
        match self {
            Self::Tensor(tensor) => tensor,
            Self::Rounded { cpu, tensor } => match Bf16Bits::of(&tensor) {
                Some(bits) => host::tensor(cpu.widen(&bits), tensor.dims()),
                None => host::widen(tensor),
            },
        }
    }

    /// The tensor's rows as an operand of a product, which reads bf16 without a pass to widen it.
    pub(crate) fn into_operand(self) -> Matrix {
        let (Self::Tensor(tensor) | Self::Rounded { tensor, .. }) = self;
        Matrix::rows_of(tensor)
    }
}

/// An operand of a matrix product: row-major values, read as they are or transposed.
#[derive(Clone)]
pub struct Matrix {
    /// The values, flat.
    pub values: Tensor<1>,
    /// The length of a row as it is stored.
    pub row_len: usize,
    /// Whether the stored rows are the operand's columns.
    pub transposed: bool,
}

impl Matrix {
    /// The matrix with a row for each vector along the last dimension of `x`.
    pub(crate) fn rows_of<const D: usize>(x: Tensor<D>) -> Self {
        let row_len = x.dims()[D - 1];
        Self {
            values: host::flatten(x),
            row_len,
            transposed: false,
        }
    }

    pub(crate) fn transposed(self) -> Self {
        Self {
            transposed: !self.transposed,
            ..self
        }
    }

    /// Rows and columns as they are stored.
    pub(crate) fn stored_shape(&self) -> [usize; 2] {
        [self.values.dims()[0] / self.row_len, self.row_len]
    }

    /// Rows and columns as the product sees them.
    #[cfg(feature = "gpu")]
    pub(crate) fn shape(&self) -> [usize; 2] {
        let [rows, columns] = self.stored_shape();
        if self.transposed {
            [columns, rows]
        } else {
            [rows, columns]
        }
    }
}

/// Where a matrix product goes.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "it lives only for one call")]
pub enum Destination {
    /// Into a new flat tensor of this type.
    New(DType),
    /// It is added to this flat tensor, in place unless the tensor is shared.
    AddTo(Tensor<1>),
}

impl Destination {
    /// Adds to `sum`, or starts a sum of type `dtype`.
    pub(crate) fn accumulating(sum: Option<Tensor<1>>, dtype: DType) -> Self {
        sum.map_or(Self::New(dtype), Self::AddTo)
    }
}

/// An RMS norm or a layer norm, over each run of as many values as `weight` has.
#[derive(Clone)]
pub struct NormSpec {
    /// Multiplies the normalized values; `f32`.
    pub weight: Tensor<1>,
    /// Added to the mean square.
    pub eps: f32,
    /// Whether the mean is removed first, as in a layer norm.
    pub centered: bool,
}

/// The results of a norm.
pub struct Normed {
    /// What was normalized: the input plus the residual branch, if there is one.
    pub input: Tensor<3>,
    /// The normalized values.
    pub output: Tensor<3>,
}

/// The gradients of a norm.
pub struct NormGradients {
    /// The gradient of the input.
    pub input: Tensor<3>,
    /// Rows that add up to the gradient of the weight.
    pub weight_rows: Tensor<2>,
}

/// Dropout whose mask is a function of a key for each row and of the column's number.
#[derive(Clone)]
pub struct DropoutSpec {
    /// The rate.
    pub mask: DropoutMask,
    /// The low and the high half of each row's key, `[rows, 2]` flattened.
    pub row_keys: Tensor<1, Int>,
    /// The number of the first column.
    pub first_column: usize,
}

/// The rows of an embedding table that one rank holds.
#[derive(Clone)]
pub struct TableRows {
    /// The ids of the rows that are here.
    pub held: Range<usize>,
    /// The number of rows over all ranks.
    pub total: usize,
    /// The length of a row.
    pub width: usize,
}

/// The result of looking up ids in an embedding table.
pub struct Embedded {
    /// `[tokens, width]` in `f32`, with zeros for the ids that are not held.
    pub rows: Tensor<2>,
    /// Whether all ids were rows of the whole table.
    pub ids: IdCheck,
}

/// Whether all ids were in range.
#[expect(clippy::large_enum_variant, reason = "it lives only for one call")]
pub enum IdCheck {
    /// They were.
    InRange,
    /// This one was not.
    OutOfRange(i64),
    /// One value, which is positive if any id was out of range. Reading it at once would make the host wait for a GPU.
    OnDevice(Tensor<1>),
}

/// Queries, keys and values, or something of each.
#[derive(Clone)]
pub struct Qkv<T = Tensor<3>> {
    /// `[batch, queries, heads * head_dim]`. The queries belong to the last of the keys' tokens.
    pub q: T,
    /// `[batch, keys, kv_heads * head_dim]`.
    pub k: T,
    /// `[batch, keys, kv_heads * head_dim]`.
    pub v: T,
}

impl<T> Qkv<T> {
    pub(crate) fn map<U>(self, mut map: impl FnMut(T) -> U) -> Qkv<U> {
        Qkv {
            q: map(self.q),
            k: map(self.k),
            v: map(self.v),
        }
    }
}

/// All that defines an attention call besides its queries, keys and values.
#[derive(Clone)]
#[non_exhaustive]
pub struct AttentionSpec {
    /// Values per head.
    pub head_dim: usize,
    /// Multiplies the scores; positive.
    pub scale: f32,
    /// The first key that each query sees, and then the last, `[2, batch, queries]` flattened.
    ///
    /// This expresses causality, windows, prefixes and packed documents. Neither decreases along a
    /// sequence, and a query always sees its own token.
    pub visible_keys: Tensor<1, Int>,
    /// Whether each query's last key is its own token's.
    pub is_causal: bool,
    /// A bound on the scaled scores, which become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Added to the scores after the cap, `[heads, queries + keys - 1]` in `f32`. A query's score for
    /// a key takes the entry `key + queries - 1 - query`.
    pub bias: Option<Tensor<2>>,
    /// Whether the bias needs a gradient.
    pub is_bias_trained: bool,
    /// For each head, a further score in every softmax, which has no value. In `f32`.
    pub sinks: Option<Tensor<1>>,
    /// Dropout on the attention probabilities, with rows `[batch, heads, queries]` and a column for each key.
    pub dropout: Option<DropoutSpec>,
}

/// The gradients of an attention call.
pub struct AttentionGradients {
    /// Of the queries, keys and values.
    pub qkv: Qkv,
    /// Of the bias, if that is trained.
    pub bias: Option<Tensor<2>>,
    /// Of the sinks, if there are any.
    pub sinks: Option<Tensor<1>>,
}

/// The sizes of an attention call.
#[derive(Clone, Copy)]
pub(crate) struct AttentionShape {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl AttentionShape {
    pub(crate) fn of(qkv: &Qkv, head_dim: usize) -> Self {
        let [batch, queries, width] = qkv.q.dims();
        let [_, keys, kv_width] = qkv.k.dims();
        Self {
            batch,
            queries,
            keys,
            heads: width / head_dim,
            kv_heads: kv_width / head_dim,
            head_dim,
        }
    }
}

/// The results of attention.
#[derive(Clone)]
pub struct Attended {
    /// Shaped like the queries.
    pub output: Tensor<3>,
    /// The logarithm of each softmax's denominator, `[batch, heads, queries]` in `f32`.
    ///
    /// Kernels that give it need both results again in the backward pass. The CPU's kernels need neither.
    pub log_sum_exp: Option<Tensor<3>>,
}

/// Some tokens' logits, with their targets.
#[derive(Clone)]
pub struct TokenLogits {
    /// `[tokens, columns]`.
    pub logits: Tensor<2>,
    /// How many columns are logits. The others are padding, which gets a gradient of zero.
    pub vocab: usize,
    /// The column of each token's target, or -1 where it is masked or on another rank.
    pub targets: Tensor<1, Int>,
}

/// The size of a micro-batch's logits on one rank.
#[derive(Clone, Copy)]
pub struct LogitsSize {
    /// Their rows.
    pub tokens: usize,
    /// Their columns.
    pub vocab: usize,
    /// The width of the output layer's input.
    pub width: usize,
}

/// How the output layer and the loss go through the tokens, so that the whole logits never exist.
#[derive(Clone, Copy)]
pub struct LogitsBlocks {
    /// The tokens in a block.
    pub tokens: usize,
    /// The columns of a block: the vocabulary, and any padding that makes the products faster.
    pub columns: usize,
}

impl LogitsSize {
    /// The most logits that a CPU holds at a time.
    const CPU_BLOCK_VALUES: usize = if cfg!(test) { 2500 } else { 16 << 20 };
    /// Fewer tokens would make a CPU's products slow.
    const CPU_LEAST_TOKENS: usize = if cfg!(test) { 1 } else { 256 };

    /// The tokens in each of the fewest equal blocks that have at most `most`.
    pub(crate) fn even_block(self, most: usize) -> usize {
        let blocks = self.tokens.div_ceil(most.max(1));
        self.tokens.div_ceil(blocks.max(1))
    }

    /// The tokens in a block on a CPU.
    pub fn block_on_cpu(self) -> usize {
        self.even_block((Self::CPU_BLOCK_VALUES / self.vocab.max(1)).max(Self::CPU_LEAST_TOKENS))
    }

    /// The tokens in a block on a GPU whose buffers have no limit.
    ///
    /// Each block reads and writes the whole gradient of the table, which takes as long as multiplying some hundreds of
    /// tokens. So blocks are large.
    pub fn block_on_gpu(self) -> usize {
        let most_values: usize = if cfg!(test) { 2500 } else { 512 << 20 };
        self.even_block(most_values / self.vocab.max(1))
    }

    /// Whether a CPU takes the logits in blocks.
    ///
    /// Computing them twice costs more time than a moderate number of them costs memory. With their gradient known
    /// beforehand they are computed once, but need a second gradient of the table.
    pub fn is_cut_on_cpu(self, is_gradient_known: bool) -> bool {
        let is_large = self.tokens * self.vocab > 4 * Self::CPU_BLOCK_VALUES;
        is_large || (is_gradient_known && self.block_on_cpu() + self.width < self.tokens)
    }
}

/// The sum of the squares of each of several tensors.
#[expect(clippy::large_enum_variant, reason = "there is one in a step")]
pub enum SumsOfSquares {
    /// The sums.
    Known(Vec<f64>),
    /// Partial sums that have not been read yet.
    OnDevice {
        /// The partial sums of all tensors, in order.
        partial_sums: Tensor<1>,
        /// How many of them each tensor has.
        counts: Vec<usize>,
    },
}

impl SumsOfSquares {
    /// The tensor that must be read to know the sums, if there is one.
    pub fn unread(&self) -> Option<Tensor<1>> {
        match self {
            Self::Known(_) => None,
            Self::OnDevice { partial_sums, .. } => Some(partial_sums.clone()),
        }
    }

    /// The sums, given the values of [`SumsOfSquares::unread`].
    pub fn finish(self, read: &[f32]) -> Vec<f64> {
        match self {
            Self::Known(sums) => sums,
            Self::OnDevice { counts, .. } => {
                let mut partial_sums = read.iter().copied().map(f64::from);
                counts
                    .into_iter()
                    .map(|count| partial_sums.by_ref().take(count).sum())
                    .collect()
            }
        }
    }
}

/// A flat weight and AdamW's two moments for it.
#[derive(Clone)]
pub struct AdamWState {
    /// The weight.
    pub weight: Tensor<1>,
    /// The running mean of the gradient.
    pub exp_avg: Tensor<1>,
    /// The running mean of its square.
    pub exp_avg_sq: Tensor<1>,
}

/// One tensor's AdamW update.
#[derive(Clone)]
pub struct AdamWUpdate {
    /// The scalars.
    pub step: AdamWStep,
    /// The gradient, before clipping.
    pub grad: Tensor<1>,
    /// What is updated, in place unless it is shared.
    pub state: AdamWState,
}
