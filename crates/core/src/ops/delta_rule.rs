//! The gated delta rule. Only its inputs are saved: the backward pass computes the states again.

use std::sync::Arc;

use burn::Tensor;
use burn::tensor::DType;

use super::custom::Op;
use super::head_exchange::{Assignment, HeadExchange};
use crate::kernels::{DeltaInputs, DeltaShape, Kernels, SavedTensor};
use crate::{Context, Result};

/// The delta rule on queries, keys and values of the compute type. The result is shaped like the values.
pub(crate) fn delta_rule(ctx: &Context, inputs: DeltaInputs, key_dim: usize) -> Result<Tensor<3>> {
    let (op, inputs) = Op::begin(inputs.into_array());
    if ctx.context_group().size > 1 {
        return context_parallel_delta_rule(ctx, op, inputs.into(), key_dim);
    }

    let (output, backward) = scan(ctx, &op, inputs.into(), key_dim)?;
    Ok(op.finish(output, move |grad_output| {
        Ok(backward.run(grad_output)?.map(Some))
    }))
}

/// Trades this rank's positions for a share of the heads and back, in one node of the tape, as
/// attention does.
fn context_parallel_delta_rule(
    ctx: &Context,
    op: Op<5>,
    inputs: DeltaInputs,
    key_dim: usize,
) -> Result<Tensor<3>> {
    let shape = DeltaShape::of(&inputs, key_dim);
    let shares = ctx.context_group().shares(shape.heads);
    let heads = Assignment::of_queries(&shares);
    let key_heads = Assignment::of_kv(&shares, shape.heads / shape.key_heads);

    let of_keys = (HeadExchange::new(ctx, key_dim), key_heads);
    let of_values = (HeadExchange::new(ctx, shape.value_dim), heads.clone());
    let of_gates = (HeadExchange::new(ctx, 1).in_dtype(DType::F32), heads);
    let routes = [
        of_keys.clone(),
        of_keys,
        of_values.clone(),
        of_gates.clone(),
        of_gates,
    ];

    let mut own_inputs = Vec::new();
    for (x, (exchange, assignment)) in inputs.into_array().into_iter().zip(&routes) {
        own_inputs.extend(exchange.to_heads(x, assignment)?);
    }
    // A rank without heads has got no input at all.
    let scanned = match <[_; 5]>::try_from(own_inputs) {
        Ok(inputs) => Some(scan(ctx, &op, inputs.into(), key_dim)?),
        Err(_) => None,
    };
    let (output, backward) = scanned.unzip();
    let (exchange, heads) = of_values;
    let output = exchange.to_tokens(output, &heads)?;

    Ok(op.finish(output, move |grad_output| {
        let mut grads = match (backward, exchange.to_heads(grad_output, &heads)?) {
            (Some(backward), Some(grad_output)) => backward.run(grad_output)?.map(Some),
            _ => Default::default(),
        };
        for (grad, (exchange, assignment)) in grads.iter_mut().zip(&routes) {
            *grad = Some(exchange.to_tokens(grad.take(), assignment)?);
        }
        Ok(grads)
    }))
}

/// The forward pass on untracked tensors that have all positions.
fn scan(
    ctx: &Context,
    op: &Op<5>,
    inputs: DeltaInputs,
    key_dim: usize,
) -> Result<(Tensor<3>, DeltaBackward)> {
    let site = ctx.next_site();
    let state = ctx
        .pass
        .cache
        .and_then(|cache| cache.borrow_mut().take_state(site));
    let result = ctx.kernels().delta_rule(inputs.clone(), key_dim, state)?;
    if let Some(cache) = ctx.pass.cache {
        cache.borrow_mut().set_state(site, result.state);
    }

    let saved = DeltaInputs {
        q: op.save(ctx, inputs.q),
        k: op.save(ctx, inputs.k),
        v: op.save(ctx, inputs.v),
        // The decays are multiplied up over many tokens, so the gates are never rounded.
        log_decay: SavedTensor::Tensor(inputs.log_decay),
        beta: SavedTensor::Tensor(inputs.beta),
    };
    Ok((
        result.output,
        DeltaBackward {
            kernels: ctx.kernels().clone(),
            saved,
            key_dim,
        },
    ))
}

/// What the delta rule's backward pass needs.
struct DeltaBackward {
    kernels: Arc<dyn Kernels>,
    saved: DeltaInputs<SavedTensor>,
    key_dim: usize,
}

impl DeltaBackward {
    fn run(self, grad_output: Tensor<3>) -> Result<[Tensor<3>; 5]> {
        let inputs = self.saved.map(SavedTensor::restore);
        Ok(self
            .kernels
            .delta_rule_backward(inputs, self.key_dim, grad_output)?
            .into_array())
    }
}
