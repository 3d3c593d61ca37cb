//! From logits to the two terms of cross-entropy, and back.

use burn::Tensor;
use burn::tensor::IndexingUpdateOp;

use crate::host::{cast, place, widen};
use crate::kernels::spec::TokenLogits;

pub fn loss_terms(
    TokenLogits {
        logits,
        vocab,
        targets,
    }: TokenLogits,
) -> Tensor<2> {
    let tokens = logits.dims()[0];
    let logits = widen(logits).narrow(1, 0, vocab);
    let targets = targets.unsqueeze_dim::<2>(1);
    let has_target = targets.clone().greater_equal_elem(0).float();
    let target_logit = logits.clone().gather(1, targets.clamp_min(0)) * has_target;
    let max = logits.clone().max_dim(1);
    let log_sum_exp = (logits - max.clone()).exp().sum_dim(1).log() + max;
    Tensor::cat(vec![log_sum_exp, target_logit], 0).reshape([2, tokens])
}

pub fn loss_terms_backward(
    logits: TokenLogits,
    terms: Tensor<2>,
    grad_terms: Tensor<2>,
) -> Tensor<2> {
    let TokenLogits {
        logits,
        vocab,
        targets,
    } = logits;
    let [tokens, columns] = logits.dims();
    let dtype = logits.dtype();
    let as_column = |terms: &Tensor<2>, row| terms.clone().narrow(0, row, 1).reshape([tokens, 1]);
    let targets = targets.unsqueeze_dim::<2>(1);
    let grad_target = as_column(&grad_terms, 1) * targets.clone().greater_equal_elem(0).float();

    // The gradient of the log-sum-exp is the softmax, and that of the target's logit is one-hot.
    let softmax = (widen(logits).narrow(1, 0, vocab) - as_column(&terms, 0)).exp();
    let grad_logits = softmax * as_column(&grad_terms, 0);
    let grad_logits =
        grad_logits.scatter(1, targets.clamp_min(0), grad_target, IndexingUpdateOp::Add);
    cast(place(grad_logits, 1, 0..vocab, columns), dtype)
}
