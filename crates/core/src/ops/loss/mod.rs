//! The two terms per token from which cross-entropy follows, on a vocabulary that may be cut.

mod blocks;

use std::ops::Range;

use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use super::exchange;
use crate::kernels::{LogitsSize, TokenLogits};
use crate::logits::Scores;
use crate::{Context, Per, Result};

/// The gradient of the terms, `[2, tokens]`, if the loss is cross-entropy and nothing else.
fn plain_gradient(ctx: &Context) -> Tensor<2> {
    let gradient = ctx.feed("the gradient of cross-entropy".into(), |inputs| {
        let per_target = inputs.counts.reciprocal(Per::Target) as f32;
        let targets = inputs
            .batch
            .samples()
            .iter()
            .flat_map(|sample| &sample.targets);
        let weights = targets.map(|target| f32::from(target.is_some()) * per_target);
        weights
            .clone()
            .chain(weights.map(|weight| -weight))
            .collect()
    });
    gradient.reshape([2, -1])
}

/// Each token's target among the `held` columns of the logits, or -1.
fn target_columns(ctx: &Context, held: Range<usize>) -> Tensor<1, Int> {
    ctx.feed_ints(format!("targets in {held:?}"), move |inputs| {
        let column = |target: &Option<u32>| match *target {
            Some(target) if held.contains(&(target as usize)) => {
                (target as usize - held.start) as i32
            }
            _ => -1,
        };
        inputs
            .batch
            .samples()
            .iter()
            .flat_map(|sample| &sample.targets)
            .map(column)
            .collect()
    })
}

/// The terms `[2, 1, tokens]` of logits that are computed whole, and saved for the backward pass.
fn of_whole_logits(ctx: &Context, logits: Tensor<3>, targets: Tensor<1, Int>) -> Result<Tensor<3>> {
    let shape @ [.., vocab] = logits.dims();
    let kernels = ctx.kernels().clone();
    let (op, [logits]) = Op::begin([logits], None);
    let logits = TokenLogits {
        logits: logits.flatten(0, 1),
        vocab,
        targets,
    };
    let terms = kernels.loss_terms(logits.clone())?;
    Ok(
        op.finish(terms.clone().unsqueeze_dim(1), move |grad_terms| {
            let grad_logits =
                kernels.loss_terms_backward(logits, terms, grad_terms.flatten(0, 1))?;
            Ok([Some(grad_logits.reshape(shape))])
        }),
    )
}

/// Each token's log-sum-exp and its target's logit (zero if masked), `[batch, seq]`.
///
/// `is_plain` promises that the model's loss is their difference and that nothing else uses them. Their gradient is then
/// known beforehand, which saves computing the logits twice.
pub(crate) fn log_sum_exp_and_target(
    ctx: &Context,
    scores: Scores,
    is_plain: bool,
) -> Result<[Tensor<2>; 2]> {
    let axis = scores.axis();
    let [batch, seq] = scores.token_shape();
    if [batch, seq] != ctx.token_shape()
        || ctx.sequence_split
        || axis.values() != ctx.pass.model.vocab_size()
    {
        return Err(ctx.mistake(format!(
            "cross-entropy needs a logit for every token and id, not {:?} along {axis}",
            [batch, seq]
        )));
    }
    let share = ctx.runtime().share(axis);
    let held = share.values(axis);
    let targets = target_columns(ctx, held.clone());

    // Under tensor parallelism the gradient also depends on the other ranks' logits.
    let is_alone = ctx.runtime().tp_group().size == 1;
    let is_gradient_known =
        is_plain && is_alone && ctx.pass.backward_follows && ctx.anchor.is_some();
    let blocks = match &scores {
        Scores::Projected(projection) => {
            let size = LogitsSize {
                tokens: batch * seq,
                vocab: held.len(),
                width: projection.input.dims()[2],
            };
            ctx.kernels().logits_blocks(size, is_gradient_known)
        }
        Scores::Computed(_) => None,
    };
    let own_terms = match (scores, blocks) {
        (Scores::Projected(projection), Some(blocks)) => {
            let known_gradient = is_gradient_known.then(|| plain_gradient(ctx));
            blocks::loss_terms(ctx, projection, targets, blocks, known_gradient)?
        }
        (scores, _) => of_whole_logits(ctx, scores.computed(ctx)?.tensor, targets)?,
    };

    // Every peer ends with the same result and so the same gradient, of which it takes its own part.
    let by_peer = exchange::join_sequence(ctx, own_terms)?; // [2, peers, tokens]
    let mut log_sum_exp = by_peer.clone().narrow(0, 0, 1);
    let mut target = by_peer.narrow(0, 1, 1);
    if !is_alone {
        let max = log_sum_exp.clone().inner().max_dim(1);
        let copies = share.copy.size as f32;
        log_sum_exp = ((log_sum_exp - max.clone()).exp().sum_dim(1) / copies).log() + max;
        target = target.sum_dim(1) / copies;
    }
    Ok([log_sum_exp, target].map(|x| x.reshape([batch, seq])))
}
