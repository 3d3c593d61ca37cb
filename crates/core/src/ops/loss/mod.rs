//! Cross-entropy over a vocabulary that tensor parallelism may cut.
//!
//! A token's loss is the difference of two *terms*: the log-sum-exp of its logits, and its target's
//! logit. Each rank computes both terms on its shard of the vocabulary, and the ranks combine them.
//! So two numbers per token travel between ranks, and the logits never do.
//!
//! The terms are the two rows of one tensor, because a node of Burn's tape has one output.

mod blocked;
mod blocks;
pub(crate) mod divergence;

use std::ops::Range;

use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use super::exchange;
use crate::kernels::{LogitsSize, TokenLogits};
use crate::logits_form::LazyLogits;
use crate::pass::Share;
use crate::{Axis, Context, Per, Result};

/// The two terms of each token's cross-entropy, both `[batch, seq]`.
pub(crate) struct LossTerms {
    pub log_sum_exp: Tensor<2>,
    /// Zero where the target is masked.
    pub target_logit: Tensor<2>,
}

/// The terms of cross-entropy against the batch's targets `ahead` positions later, over the whole vocabulary.
///
/// `is_whole_loss` promises that the model's loss is the difference of the terms, and that nothing
/// else uses the terms. Their gradient is then known in advance, which saves computing the logits
/// twice.
pub(crate) fn loss_terms(
    ctx: &Context,
    logits: LazyLogits,
    ahead: usize,
    is_whole_loss: bool,
) -> Result<LossTerms> {
    let vocab = logits.axis();
    let token_shape = logits.token_shape();
    let has_all_tokens = token_shape == ctx.token_shape() && !ctx.sequence_split;
    let has_all_ids = vocab.values() == ctx.pass.vocab_size;
    let has_classes = !has_all_ids && vocab.name() != "vocab";
    if !has_all_tokens || !(has_all_ids || has_classes) {
        return Err(ctx.model_error(format!(
            "cross-entropy needs a logit for every token and id, not {token_shape:?} along {vocab}"
        )));
    }

    if has_classes {
        check_classes(ctx, vocab);
    }

    // Under tensor parallelism the gradient also depends on the other ranks' logits.
    let is_single_rank = ctx.runtime().tp_group().size == 1;
    let is_recording = ctx.anchor.is_some();
    let is_gradient_known = is_whole_loss && is_single_rank && is_recording;

    let share = ctx.runtime().share(vocab);
    let local_ids = share.values(vocab);
    let targets = target_columns(ctx, local_ids.clone(), ahead);
    let local_terms = local_terms(ctx, logits, targets, local_ids.len(), is_gradient_known)?;
    combine_ranks(ctx, local_terms, &share, token_shape)
}

/// Makes the step fail if a target is no class along `classes`. Its loss would otherwise look real.
fn check_classes(ctx: &Context, classes: Axis) {
    let count = classes.values();
    let strays = ctx.float_input(format!("targets from {count} on"), move |inputs| {
        let targets = inputs.batch.targets(0..inputs.batch.seq_len(), 0).flatten();
        vec![targets.filter(|&target| target as usize >= count).count() as f32]
    });
    let message = format!(
        "cross-entropy along {classes} was given a target of {count} or more; number the classes from 0, \
         and mask all other targets"
    );
    ctx.fail_later_if(strays, ctx.model_error(message));
}

/// The terms `[2, 1, tokens]` over the `local_vocab` ids of this rank's shard.
fn local_terms(
    ctx: &Context,
    logits: LazyLogits,
    targets: Tensor<1, Int>,
    local_vocab: usize,
    is_gradient_known: bool,
) -> Result<Tensor<3>> {
    let LazyLogits::Deferred(projection) = logits else {
        return terms_from_saved_logits(ctx, logits, targets);
    };

    let [batch, seq, width] = projection.input.dims();
    let size = LogitsSize {
        tokens: batch * seq,
        vocab: local_vocab,
        width,
    };
    // The blocks fix the order of sums, so in an exact run they are the same under every schedule.
    let works_ahead = is_gradient_known && ctx.pass.backward_follows;
    let is_cut_for_it = works_ahead || (is_gradient_known && ctx.pass.is_exact);
    let Some(blocks) = ctx.kernels().logits_blocks(size, is_cut_for_it) else {
        return terms_from_saved_logits(ctx, LazyLogits::Deferred(projection), targets);
    };

    let known_grad_terms = works_ahead.then(|| cross_entropy_gradient(ctx));
    blocked::loss_terms(ctx, *projection, targets, blocks, known_grad_terms)
}

/// The terms `[2, 1, tokens]`, from logits that are computed at once and saved for the backward
/// pass.
fn terms_from_saved_logits(
    ctx: &Context,
    logits: LazyLogits,
    targets: Tensor<1, Int>,
) -> Result<Tensor<3>> {
    let logits = logits.compute(ctx)?.tensor;
    let [batch, seq, vocab] = logits.dims();

    let kernels = ctx.kernels().clone();
    let (op, [logits]) = Op::begin([logits]);
    let logits = TokenLogits {
        logits: logits.flatten(0, 1),
        vocab,
        targets,
    };
    let terms = kernels.loss_terms(logits.clone())?; // [2, tokens]

    let output = terms.clone().unsqueeze_dim(1);
    Ok(op.finish(output, move |grad_terms| {
        let grad_logits = kernels.loss_terms_backward(logits, terms, grad_terms.flatten(0, 1))?;
        Ok([Some(grad_logits.reshape([batch, seq, vocab]))])
    }))
}

/// Turns each rank's terms over its own shard into the terms over the whole vocabulary.
fn combine_ranks(
    ctx: &Context,
    local_terms: Tensor<3>,
    share: &Share,
    token_shape: [usize; 2],
) -> Result<LossTerms> {
    // Every rank ends with the same result and so with the same gradient, of which the backward
    // pass of this gather keeps the rank's own slice.
    let by_rank = exchange::gather_sequence(ctx, local_terms)?; // [2, ranks, tokens]
    let mut log_sum_exp = by_rank.clone().narrow(0, 0, 1);
    let mut target_logit = by_rank.narrow(0, 1, 1);

    if ctx.runtime().tp_group().size > 1 {
        // The sums over ranks count a shard once for each rank that holds a copy of the shard.
        let copies = share.copy.size as f32;
        let max = log_sum_exp.clone().inner().max_dim(1); // [1, 1, tokens]
        let sum_exp = (log_sum_exp - max.clone()).exp().sum_dim(1) / copies;
        log_sum_exp = sum_exp.log() + max;
        target_logit = target_logit.sum_dim(1) / copies;
    }

    Ok(LossTerms {
        log_sum_exp: log_sum_exp.reshape(token_shape),
        target_logit: target_logit.reshape(token_shape),
    })
}

/// `log(Σ exp(x))` along `dim`, which keeps a length of 1.
fn log_sum_exp(x: Tensor<3>, dim: usize) -> Tensor<3> {
    let max = x.clone().inner().max_dim(dim);
    (x - max.clone()).exp().sum_dim(dim).log() + max
}

/// The column of each token's target in this rank's logits, `[tokens]`; -1 where the target is
/// masked or on another rank.
fn target_columns(ctx: &Context, local_ids: Range<usize>, ahead: usize) -> Tensor<1, Int> {
    let positions = ctx.context_positions();
    ctx.int_input(
        format!("targets {ahead} ahead in {local_ids:?}"),
        move |inputs| {
            let column = |target: Option<u32>| match target.map(|id| id as usize) {
                Some(id) if local_ids.contains(&id) => (id - local_ids.start) as i32,
                _ => -1,
            };
            inputs
                .batch
                .targets(positions.clone(), ahead)
                .map(column)
                .collect()
        },
    )
}

/// The gradient of the terms, `[2, tokens]`, when the loss is the mean cross-entropy alone.
fn cross_entropy_gradient(ctx: &Context) -> Tensor<2> {
    let positions = ctx.context_positions();
    let grad_terms = ctx.float_input("the gradient of cross-entropy".into(), move |inputs| {
        let targets = || inputs.batch.targets(positions.clone(), 0);
        let per_target = inputs.counts.reciprocal(Per::Target) as f32;
        let weight = |target: Option<u32>| if target.is_some() { per_target } else { 0.0 };

        let grad_log_sum_exp = targets().map(weight);
        let grad_target_logit = targets().map(|target| -weight(target));
        grad_log_sum_exp.chain(grad_target_logit).collect()
    });
    grad_terms.reshape([2, -1])
}
