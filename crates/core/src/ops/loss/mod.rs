//! The two numbers per token from which cross-entropy follows, on a vocabulary that may be cut.

mod blocks;
mod softmax;

pub use blocks::LogitsSize;
use burn::Tensor;
use softmax::Softmax;

use super::custom::Op;
use super::exchange;
use crate::logits::Scores;
use crate::{Context, Per, Result};

/// The gradient that those numbers get if the loss is cross-entropy and nothing else.
fn plain_gradient(ctx: &Context) -> Tensor<3> {
    let weights = ctx.target_mask().inner().reshape([1, 1, -1]) * ctx.pass.facts.counts.reciprocal(Per::Target) as f32;
    Tensor::cat(vec![weights.clone(), -weights], 0)
}

/// Each token's log-sum-exp and its target's logit (zero if masked), `[batch, seq]`.
///
/// `is_plain` says that they are likely to be used for cross-entropy alone, which only affects the cost.
pub(crate) fn log_sum_exp_and_target(ctx: &Context, scores: Scores, is_plain: bool) -> Result<[Tensor<2>; 2]> {
    let (axis, [batch, seq]) = (scores.axis(), scores.token_shape());
    if [batch, seq] != ctx.token_shape() || ctx.sequence_split || axis.values() != ctx.pass.model.vocab_size() {
        return Err(ctx.mistake(format!(
            "cross-entropy needs a logit for every token and id, not {:?} along {axis}",
            [batch, seq]
        )));
    }
    let share = ctx.runtime().share(axis);
    let (held, columns) = (share.values(axis), share.values(axis));
    let columns = ctx.feed_ints(format!("targets in {held:?}"), move |facts| {
        let column =
            |target: u32| columns.contains(&(target as usize)).then(|| (target as usize - columns.start) as i32);
        facts
            .batch
            .samples()
            .iter()
            .flat_map(|sample| &sample.targets)
            .map(|target| target.and_then(column).unwrap_or(-1))
            .collect()
    });
    let softmax = Softmax { cpu: ctx.cpu(), columns };
    let (is_on_cpu, is_alone) = (ctx.cpu().is_some(), ctx.runtime().peers().count == 1);
    let is_gradient_known = is_plain && is_on_cpu && is_alone && ctx.pass.backward_follows && ctx.anchor.is_some();
    let size = |width| LogitsSize { tokens: batch * seq, vocab: held.len(), width };
    let local = match scores {
        Scores::Projected(projection)
            if !is_on_cpu || size(projection.input.dims()[2]).is_cut_on_cpu(is_gradient_known) =>
        {
            let size = size(projection.input.dims()[2]);
            blocks::in_blocks(ctx, projection, softmax, size, is_gradient_known.then(|| plain_gradient(ctx)))?
        }
        scores => {
            let (op, [logits]) = Op::begin([scores.computed(ctx)?.tensor], None);
            let (both, shape) = (softmax.forward(logits.clone().flatten(0, 1), &(0..batch * seq)), logits.dims());
            op.finish(both.clone(), move |gradient| {
                Ok([Some(softmax.backward(logits.flatten(0, 1), &(0..batch * seq), &both, &gradient).reshape(shape))])
            })
        }
    };

    // Every peer ends with the same result and so the same gradient, of which it takes its own part.
    let by_peer = exchange::join_sequence(ctx, local)?;
    let [mut log_sum_exp, mut target] = [0, 1].map(|which| by_peer.clone().narrow(0, which, 1));
    if ctx.runtime().peers().count > 1 {
        let (max, copies) = (log_sum_exp.clone().inner().max_dim(1), share.copy.count as f32);
        log_sum_exp = ((log_sum_exp - max.clone()).exp().sum_dim(1) / copies).log() + max;
        target = target.sum_dim(1) / copies;
    }
    Ok([log_sum_exp, target].map(|x| x.reshape([batch, seq])))
}
