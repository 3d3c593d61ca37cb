//! The borders of a split region, as differentiable operations. Each one's backward pass is another one's forward.

use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use crate::engine::Runtime;
use crate::host::flatten;
use crate::{Context, Result};

type Move = fn(&dyn Runtime, Tensor<3>) -> Result<Tensor<3>>;

fn identity(_: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    Ok(x)
}

pub(crate) fn sum(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let shape = x.dims();
    Ok(runtime.all_reduce(flatten(x))?.reshape(shape))
}

/// Joins the peers' tensors along dimension 1.
pub(crate) fn gather(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let ([batch, seq, width], peers) = (x.dims(), runtime.tp_group().size);
    let by_peer = runtime
        .all_gather(flatten(x))?
        .reshape([peers, batch, seq * width]);
    Ok(by_peer.swap_dims(0, 1).reshape([batch, peers * seq, width]))
}

fn reduce_scatter(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let ([batch, seq, width], peers) = (x.dims(), runtime.tp_group().size);
    let by_peer = x
        .reshape([batch, peers, seq / peers * width])
        .swap_dims(0, 1);
    Ok(runtime
        .reduce_scatter(flatten(by_peer))?
        .reshape([batch, seq / peers, width]))
}

fn own_part(runtime: &dyn Runtime, x: Tensor<3>) -> Result<Tensor<3>> {
    let own = runtime.tp_group().range_of(x.dims()[1]);
    Ok(x.narrow(1, own.start, own.len()))
}

fn exchange(ctx: &Context, x: Tensor<3>, forward: Move, backward: Move) -> Result<Tensor<3>> {
    let runtime = ctx.runtime().clone();
    if runtime.tp_group().size == 1 {
        return Ok(x);
    }
    let (op, [x]) = Op::begin([x], None);
    Ok(op.finish(forward(&*runtime, x)?, move |gradient| {
        Ok([Some(backward(&*runtime, gradient)?)])
    }))
}

/// A whole tensor, at all positions, for peers that each use it in their own way.
pub(crate) fn enter(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    if ctx.sequence_split {
        exchange(ctx, x, gather, reduce_scatter)
    } else {
        exchange(ctx, x, identity, sum)
    }
}

/// `ids` at all positions, also where peers divide the sequence.
pub(crate) fn all_positions(ctx: &Context, ids: Tensor<2, Int>) -> Result<Tensor<2, Int>> {
    if !ctx.sequence_split {
        return Ok(ids);
    }
    // Ranks exchange floats, which hold only 24 bits exactly. So each id travels as two halves.
    let ids = ids.inner();
    let halves = [
        ids.clone().bitwise_right_shift_scalar(16),
        ids.bitwise_and_scalar(0xffff),
    ];
    let gathered = gather(
        &**ctx.runtime(),
        Tensor::stack::<3>(halves.into(), 2).float(),
    )?
    .int();
    let [high, low] = [0, 1].map(|half| gathered.clone().narrow(2, half, 1).squeeze_dim(2));
    Ok(high * 0x1_0000 + low)
}

/// The whole tensor that the peers' partial ones add up to.
pub(crate) fn leave(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    if ctx.sequence_split {
        exchange(ctx, x, reduce_scatter, gather)
    } else {
        exchange(ctx, x, sum, identity)
    }
}

pub(crate) fn divide_sequence(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    exchange(ctx, x, own_part, gather)
}

pub(crate) fn join_sequence(ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
    exchange(ctx, x, gather, own_part)
}
