//! The trait that all operations compute through.

use std::fmt::Debug;

use ashloom_kernels::{ClampedSwiglu, Quantization};
use burn::Tensor;
use burn::tensor::{DType, Int};

use super::expert_spec::{RowGroups, RowSources};
use super::fixed_point::{self, FixedSum};
use super::portable;
use super::recurrent_spec::{DeltaInputs, DeltaOutput, ShortConvGradients, ShortConvSpec};
use super::spec::*;
use crate::{Result, host};

/// Forward and backward kernels on untracked tensors of one device. The defaults are the portable definitions.
///
/// Unless a method says otherwise, it computes in `f32`, its result has the type of its input, and a gradient has the
/// type of the tensor that it belongs to.
pub trait Kernels: Debug + Send + Sync {
    /// The type of the operands of products, and of the activations between a block's linear layers.
    fn compute_dtype(&self) -> DType;

    /// Sets an activation aside for the backward pass.
    fn save(&self, x: Tensor<3>) -> SavedTensor {
        SavedTensor::Tensor(x)
    }

    /// Each of the flat `f32` weights in the [compute type](Kernels::compute_dtype).
    fn cast_weights(&self, weights: Vec<Tensor<1>>) -> Result<Vec<Tensor<1>>> {
        Ok(portable::cast_all(weights, self.compute_dtype()))
    }

    /// `sum + addend`, both `f32`.
    fn add(&self, sum: Tensor<1>, addend: Tensor<1>) -> Tensor<1> {
        sum + addend
    }

    /// `a · b`, flat, with the operands in the compute type and the sums in `f32`.
    fn matmul(&self, a: Matrix, b: Matrix, destination: Destination) -> Result<Tensor<1>> {
        portable::matmul(self.compute_dtype(), a, b, destination)
    }

    /// Each group of the rows of `x` times its own matrix, flat. Rows in no group give zeros.
    ///
    /// `weights` holds one matrix for each group, one after the other. `x` is not transposed.
    fn grouped_matmul(
        &self,
        x: Matrix,
        weights: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        portable::grouped_matmul(
            |a, b, to| self.matmul(a, b, to),
            x,
            weights,
            groups,
            destination,
        )
    }

    /// `aᵀ · b` over each group of rows, one result after the other: the gradient of the weights of
    /// [`Kernels::grouped_matmul`]. Neither operand is transposed.
    fn grouped_weight_gradient(
        &self,
        a: Matrix,
        b: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        portable::grouped_weight_gradient(
            |a, b, to| self.matmul(a, b, to),
            a,
            b,
            groups,
            destination,
        )
    }

    /// The columns of each row's `k` largest `f32` scores, `[rows, k]` flattened and the largest
    /// first. Of equal scores the earlier column wins.
    fn top_k(&self, scores: Tensor<2>, k: usize) -> Result<Tensor<1, Int>> {
        Ok(portable::top_k(scores, k))
    }

    /// For each result row, the sum of its sources among the rows of `x`, in the type `dtype`. With
    /// `weights`, which are `f32`, each source is multiplied by its own.
    fn gather_rows(
        &self,
        x: Tensor<2>,
        sources: &RowSources,
        weights: Option<Tensor<1>>,
        dtype: DType,
    ) -> Result<Tensor<2>> {
        Ok(portable::gather_rows(x, sources, weights, dtype))
    }

    /// The dot product of each row of `a` with each of its sources in `x`: the gradient of the
    /// weights of [`Kernels::gather_rows`]. `a` and the result are `f32`.
    fn dot_rows(&self, a: Tensor<2>, x: Tensor<2>, sources: &RowSources) -> Result<Tensor<1>> {
        Ok(portable::dot_rows(a, x, sources))
    }

    /// Adds `bias` to each vector along the last dimension.
    fn add_bias(&self, x: Tensor<3>, bias: Tensor<1>) -> Result<Tensor<3>> {
        Ok(portable::add_bias(x, bias))
    }

    /// `sum` plus the sum of `rows`, in `f32`.
    fn sum_rows(&self, rows: Tensor<2>, sum: Option<Tensor<1>>) -> Result<Tensor<1>> {
        Ok(portable::sum_rows(rows, sum))
    }

    /// Normalizes `x + branch`, and adds `bias`.
    fn norm(
        &self,
        spec: NormSpec,
        x: Tensor<3>,
        branch: Option<Tensor<3>>,
        bias: Option<Tensor<1>>,
    ) -> Result<Normed> {
        Ok(portable::norm(spec, x, branch, bias))
    }

    /// The gradients of a norm of `input`. `grad_residual`, the input's gradient from its other uses, is added in.
    fn norm_backward(
        &self,
        spec: NormSpec,
        input: Tensor<3>,
        grad_output: Tensor<3>,
        grad_residual: Option<Tensor<3>>,
    ) -> Result<NormGradients> {
        Ok(portable::norm_backward(
            spec,
            input,
            grad_output,
            grad_residual,
        ))
    }

    /// Rotates each head of `x`, or with `inverse` rotates it back, which is also the backward pass.
    ///
    /// `angles` is `[batch, seq, head_dim]`: each token's cosines, and then its sines.
    fn rope(
        &self,
        x: Tensor<3>,
        angles: Tensor<3>,
        layout: RopeLayout,
        inverse: bool,
    ) -> Result<Tensor<3>> {
        Ok(portable::rope(x, angles, layout, inverse))
    }

    /// `silu(gate) * up`.
    fn swiglu(&self, gate: Tensor<3>, up: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::swiglu(gate, up))
    }

    /// The gradients of `gate` and `up`.
    fn swiglu_backward(
        &self,
        gate: Tensor<3>,
        up: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<[Tensor<3>; 2]> {
        Ok(portable::swiglu_backward(gate, up, grad_output))
    }

    /// `x * sigmoid(x)`.
    fn silu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        self.swiglu(x.clone(), x.ones_like())
    }

    /// The gradient of `x`.
    fn silu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        let [grad_x, _] = self.swiglu_backward(x.clone(), x.ones_like(), grad_output)?;
        Ok(grad_x)
    }

    /// One value for each pair of neighbours along the last dimension, a gate and an up value.
    fn clamped_swiglu(&self, spec: ClampedSwiglu, pairs: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::clamped_swiglu(spec, pairs))
    }

    /// The gradient of `pairs`.
    fn clamped_swiglu_backward(
        &self,
        spec: ClampedSwiglu,
        pairs: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<Tensor<3>> {
        Ok(portable::clamped_swiglu_backward(spec, pairs, grad_output))
    }

    /// GELU in its `tanh` form.
    fn gelu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::gelu(x))
    }

    /// The gradient of `x`.
    fn gelu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::gelu_backward(x, grad_output))
    }

    /// GELU with the error function.
    fn exact_gelu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::exact_gelu(x))
    }

    /// The gradient of `x`.
    fn exact_gelu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::exact_gelu_backward(x, grad_output))
    }

    /// Dropout, with a row for each token. It is its own backward pass.
    fn dropout(&self, spec: &DropoutSpec, x: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::dropout(spec, x))
    }

    /// The row of the flat `table` for each id.
    fn embedding(
        &self,
        rows: &TableRows,
        table: Tensor<1>,
        ids: Tensor<1, Int>,
    ) -> Result<Embedded> {
        Ok(portable::embedding(rows, table, ids))
    }

    /// Adds each row of `grad_output` to its id's row of `sum`, the table's flat gradient so far.
    fn embedding_backward(
        &self,
        rows: &TableRows,
        ids: Tensor<1, Int>,
        grad_output: Tensor<2>,
        sum: Option<Tensor<1>>,
    ) -> Result<Tensor<1>> {
        Ok(portable::embedding_backward(rows, ids, grad_output, sum))
    }

    /// Causal attention with grouped heads. The scores are never kept.
    fn attention(&self, spec: &AttentionSpec, qkv: Qkv) -> Result<Attended> {
        portable::attention(spec, qkv)
    }

    /// The gradients of attention. `forward` is given if the forward pass had a log-sum-exp.
    fn attention_backward(
        &self,
        spec: &AttentionSpec,
        qkv: Qkv,
        _forward: Option<Attended>,
        grad_output: Tensor<3>,
    ) -> Result<AttentionGradients> {
        portable::attention_backward(spec, qkv, grad_output)
    }

    /// A causal convolution along the sequence.
    fn short_conv(&self, spec: ShortConvSpec, x: Tensor<3>) -> Result<Tensor<3>> {
        Ok(portable::short_conv(spec, x))
    }

    /// The gradients of the convolution's input and weight.
    fn short_conv_backward(
        &self,
        spec: ShortConvSpec,
        x: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<ShortConvGradients> {
        Ok(portable::short_conv_backward(spec, x, grad_output))
    }

    /// The gated delta rule, from `state` or from zeros.
    fn delta_rule(
        &self,
        inputs: DeltaInputs,
        key_dim: usize,
        state: Option<Tensor<3>>,
    ) -> Result<DeltaOutput> {
        portable::delta_rule(inputs, key_dim, state)
    }

    /// The gradients of a delta rule whose states started as zeros.
    fn delta_rule_backward(
        &self,
        inputs: DeltaInputs,
        key_dim: usize,
        grad_output: Tensor<3>,
    ) -> Result<DeltaInputs> {
        portable::delta_rule_backward(inputs, key_dim, grad_output)
    }

    /// How to go through logits of this size in blocks; `None` to compute them whole and keep them.
    fn logits_blocks(&self, size: LogitsSize, _is_gradient_known: bool) -> Option<LogitsBlocks> {
        Some(LogitsBlocks {
            tokens: size.block_on_cpu(),
            columns: size.vocab,
        })
    }

    /// The two terms of cross-entropy, `[2, tokens]` in `f32`: the log-sum-exp, then the target's logit or zero.
    fn loss_terms(&self, logits: TokenLogits) -> Result<Tensor<2>> {
        Ok(portable::loss_terms(logits))
    }

    /// The gradient of the logits, from the `terms` that they gave and the gradient of those.
    fn loss_terms_backward(
        &self,
        logits: TokenLogits,
        terms: Tensor<2>,
        grad_terms: Tensor<2>,
    ) -> Result<Tensor<2>> {
        Ok(portable::loss_terms_backward(logits, terms, grad_terms))
    }

    /// The sum of the squares of each `f32` tensor, none of which is empty.
    fn sums_of_squares(&self, tensors: Vec<Tensor<1>>) -> Result<SumsOfSquares> {
        Ok(portable::sums_of_squares(tensors))
    }

    /// Rounds each `f32` value of `addend` to an integer, and adds it to `sum`.
    fn add_quantized(
        &self,
        sum: FixedSum,
        addend: Tensor<1>,
        how: Quantization,
    ) -> Result<FixedSum> {
        Ok(fixed_point::add_quantized(sum, addend, how))
    }

    /// The sum of two tensors of [words](FixedSum::words).
    fn add_integers(&self, words: Tensor<1>, addend: Tensor<1>) -> Result<Tensor<1>> {
        Ok(fixed_point::add_integers(words, addend))
    }

    /// The integers in `words`, divided by `scale`, in `f32`.
    fn dequantize(&self, words: Tensor<1>, scale: f32) -> Result<Tensor<1>> {
        Ok(fixed_point::dequantize(words, scale))
    }

    /// The sum of the squares of all `f32` `tensors` in units of 2^-64, however the values are divided among them.
    /// It is `None` unless all values are below 2^16.
    fn integer_sum_of_squares(&self, tensors: Vec<Tensor<1>>) -> Result<Option<i128>> {
        Ok(fixed_point::integer_sum_of_squares(tensors))
    }

    /// AdamW on several tensors.
    fn adamw(&self, updates: Vec<AdamWUpdate>) -> Result<Vec<AdamWState>> {
        Ok(updates.into_iter().map(portable::adamw).collect())
    }
}

impl dyn Kernels {
    /// `x` in the compute type.
    pub(crate) fn to_compute_dtype<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        host::cast(x, self.compute_dtype())
    }
}

/// The portable definitions alone, with this compute type.
#[derive(Debug)]
pub struct PortableKernels(pub DType);

impl Kernels for PortableKernels {
    fn compute_dtype(&self) -> DType {
        self.0
    }
}
