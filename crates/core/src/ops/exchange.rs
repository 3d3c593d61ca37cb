//! The collectives of tensor and sequence parallelism, as differentiable operations.
//!
//! In a *parallel region*, such as the inside of attention or of an MLP, each rank of the
//! tensor-parallel group has all positions and a shard of the features. Outside, each rank has all
//! features, and under sequence parallelism a shard of the positions.
//!
//! | Operation | Forward | Backward |
//! |---|---|---|
//! | enter a region (Megatron's `f`) | nothing | all-reduce |
//! | leave a region (Megatron's `g`) | all-reduce | nothing |
//! | enter, under sequence parallelism | all-gather | reduce-scatter |
//! | leave, under sequence parallelism | reduce-scatter | all-gather |
//! | sum within a region | all-reduce | all-reduce |
//! | scatter the sequence | take the local shard | all-gather |
//! | gather the sequence | all-gather | take the local shard |
//!
//! All ranks of the group must make these calls in the same order, in both passes.

use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use crate::host::flatten;
use crate::pass::Runtime;
use crate::{Context, Result};

/// Gives every rank all positions of the whole tensor `x`, for use with its own shard of weights.
pub(crate) fn enter_parallel_region(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    if ctx.sequence_split {
        exchange(ctx, x, all_gather, reduce_scatter)
    } else {
        exchange(ctx, x, identity, all_reduce)
    }
}

/// Adds up the ranks' partial results to a whole tensor.
pub(crate) fn leave_parallel_region(ctx: &Context, partial: Tensor<3>) -> Result<Tensor<3>> {
    if ctx.sequence_split {
        exchange(ctx, partial, reduce_scatter, all_gather)
    } else {
        exchange(ctx, partial, all_reduce, identity)
    }
}

/// Adds up the ranks' partial results, for further use within the parallel region.
pub(crate) fn sum_within_region(ctx: &Context, partial: Tensor<3>) -> Result<Tensor<3>> {
    exchange(ctx, partial, all_reduce, all_reduce)
}

/// Keeps this rank's shard of dimension 1 of a replicated tensor.
pub(crate) fn scatter_sequence(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    exchange(ctx, x, local_shard, all_gather)
}

/// Joins the ranks' shards of dimension 1 to a replicated tensor.
pub(crate) fn gather_sequence(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    exchange(ctx, x, all_gather, local_shard)
}

/// `ids` at all positions, also under sequence parallelism.
pub(crate) fn all_gather_ids(ctx: &Context, ids: Tensor<2, Int>) -> Result<Tensor<2, Int>> {
    if !ctx.sequence_split {
        return Ok(ids);
    }

    // Ranks exchange floats, which hold only 24 bits exactly. So each id travels as two halves.
    let ids = ids.inner();
    let high = ids.clone().bitwise_right_shift_scalar(16);
    let low = ids.bitwise_and_scalar(0xffff);
    let halves = Tensor::stack::<3>(vec![high, low], 2).float(); // [batch, seq / ranks, 2]

    let halves = all_gather(ctx.runtime().as_ref(), halves)?.int(); // [batch, seq, 2]
    let high: Tensor<2, Int> = halves.clone().narrow(2, 0, 1).squeeze_dim(2);
    let low: Tensor<2, Int> = halves.narrow(2, 1, 1).squeeze_dim(2);
    Ok(high * 0x1_0000 + low)
}

/// A collective on untracked tensors.
type Collective = fn(&dyn Runtime, Tensor<3>) -> Result<Tensor<3>>;

/// Applies `forward` to `x`, and records that `backward` applies to the gradient.
fn exchange(
    ctx: &Context,
    x: Tensor<3>,
    forward: Collective,
    backward: Collective,
) -> Result<Tensor<3>> {
    let runtime = ctx.runtime().clone();
    if runtime.tp_group().size == 1 {
        return Ok(x);
    }

    let (op, [x]) = Op::begin([x]);
    let output = forward(runtime.as_ref(), x)?;

    Ok(op.finish(output, move |grad_output| {
        let grad_x = backward(runtime.as_ref(), grad_output)?;
        Ok([Some(grad_x)])
    }))
}

fn identity(_: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    Ok(x)
}

pub(super) fn all_reduce(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let shape = x.dims();
    let sum = runtime.all_reduce(flatten(x))?;
    Ok(sum.reshape(shape))
}

/// `[batch, seq, width]` to `[batch, ranks * seq, width]`.
fn all_gather(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let [batch, seq, width] = x.dims();
    let ranks = runtime.tp_group().size;

    let gathered = runtime.all_gather(flatten(x))?;
    let by_rank = gathered.reshape([ranks, batch, seq * width]);
    Ok(by_rank.swap_dims(0, 1).reshape([batch, ranks * seq, width]))
}

/// `[batch, seq, width]` to `[batch, seq / ranks, width]`.
fn reduce_scatter(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let [batch, seq, width] = x.dims();
    let ranks = runtime.tp_group().size;
    let local_seq = seq / ranks;

    // The flat collective gives each rank one contiguous run, so the ranks must come first.
    let by_rank = x.reshape([batch, ranks, local_seq * width]).swap_dims(0, 1);
    let shard = runtime.reduce_scatter(flatten(by_rank))?;
    Ok(shard.reshape([batch, local_seq, width]))
}

/// `[batch, seq, width]` to `[batch, seq / ranks, width]`, without communication.
fn local_shard(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let positions = runtime.tp_group().range_of(x.dims()[1]);
    Ok(x.narrow(1, positions.start, positions.len()))
}
