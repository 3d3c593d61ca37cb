//! Each kernel as plain Burn operations. These define what the faster kernels must compute.
//!
//! None makes a tensor from host data or reads one, so all can be captured in a graph.

mod activation;
mod attention;
mod delta_rule;
mod dropout;
mod embedding;
mod experts;
mod linear;
mod loss;
mod norm;
mod optimizer;
mod rope;
mod short_conv;

pub(super) use activation::{
    clamped_swiglu, clamped_swiglu_backward, exact_gelu, exact_gelu_backward, gelu, gelu_backward,
    swiglu, swiglu_backward,
};
pub(super) use attention::{attention, attention_backward};
pub(super) use delta_rule::{delta_rule, delta_rule_backward};
pub(super) use dropout::dropout;
pub(super) use embedding::{embedding, embedding_backward};
pub(super) use experts::{dot_rows, gather_rows, grouped_matmul, grouped_weight_gradient, top_k};
pub(super) use linear::{add_bias, cast_all, matmul, sum_rows};
pub(super) use loss::{loss_terms, loss_terms_backward};
pub(super) use norm::{norm, norm_backward};
pub(super) use optimizer::{adamw, sums_of_squares};
pub(super) use rope::rope;
pub(super) use short_conv::{short_conv, short_conv_backward};
