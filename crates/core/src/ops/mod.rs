//! Differentiable operations: what `torch.autograd.Function`s are in PyTorch.
//!
//! Every operation has the same three steps:
//!
//! 1. `Op::begin` takes the inputs off Burn's tape, and remembers their nodes.
//! 2. The context's `Kernels` compute the output from those untracked inputs.
//! 3. `Op::finish` puts the output on the tape, with a closure for the backward pass.
//!
//! No operation knows which device it runs on. A gradient always has the type of the tensor that it
//! belongs to. Parameters are not on the tape: a backward closure hands their gradients to the
//! runtime through a `ParamHandle`.

pub(crate) mod activation;
mod adapter;
pub(crate) mod attention;
pub(crate) mod attention_mask;
pub(crate) mod cast;
pub(crate) mod custom;
pub(crate) mod delta_rule;
pub(crate) mod dispatch;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod exchange;
pub(crate) mod expert_bias;
mod head_exchange;
mod history;
mod junction;
pub(crate) mod lazy_logits;
pub(crate) mod linear;
pub(crate) mod loss;
mod noise;
pub(crate) mod norm;
pub(crate) mod param;
pub(crate) mod rope;
pub(crate) mod sequence;
pub(crate) mod short_conv;
#[cfg(test)]
mod tests;
mod util;

pub(crate) use util::{any_token_differs, check_features, differ, differ_by, rounding_in, try_map};
