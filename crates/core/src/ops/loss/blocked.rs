//! The output layer fused with cross-entropy, a block of tokens at a time, so that the whole logits
//! never exist. Other trainers call this chunked or fused linear cross-entropy.
//!
//! The backward pass needs each block's logits. There are two ways to have them:
//!
//! - If the gradient of the loss terms is known in advance, the forward pass also does the backward
//!   work of each block, while that block's logits exist.
//! - Otherwise the backward pass computes each block's logits again.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::Int;

use super::blocks::{BlockedProjection, Gradients, slice_terms};
use crate::kernels::{Kernels, LogitsBlocks, Matrix, TokenLogits};
use crate::logits_form::Projection;
use crate::{Context, Result, host};

/// The terms of cross-entropy for all tokens, `[2, 1, tokens]`.
///
/// `known_grad_terms`, if given, must be the gradient that the terms will get: the gradient that
/// arrives in the backward pass is then ignored.
pub(super) fn loss_terms(
    ctx: &Context,
    projection: Projection,
    targets: Tensor<1, Int>,
    blocks: LogitsBlocks,
    known_grad_terms: Option<Tensor<2>>,
) -> Result<Tensor<3>> {
    let (op, projection, table) = BlockedProjection::begin(ctx, projection, blocks)?;
    let loss = BlockedLoss {
        kernels: ctx.kernels().clone(),
        projection,
        targets,
    };
    let (terms, early_grads) = loss.forward(table, known_grad_terms)?;

    let output = terms.clone().unsqueeze_dim(1);
    Ok(op.finish(output, move |grad_terms| {
        let grads = match early_grads {
            Some(grads) => grads,
            None => loss.backward(terms, grad_terms.flatten(0, 1))?,
        };
        loss.projection.deliver(grads)
    }))
}

struct BlockedLoss {
    kernels: Arc<dyn Kernels>,
    projection: BlockedProjection,
    /// `[tokens]`.
    targets: Tensor<1, Int>,
}

impl BlockedLoss {
    /// The terms `[2, tokens]`, and the gradients too if `known_grad_terms` is given.
    fn forward(
        &self,
        table: Matrix,
        known_grad_terms: Option<Tensor<2>>,
    ) -> Result<(Tensor<2>, Option<Gradients>)> {
        let mut all_terms = Vec::new();
        let mut grads = Gradients::default();

        for tokens in self.projection.token_blocks() {
            let logits = self.logits(&table, &tokens)?;
            let terms = self.kernels.loss_terms(logits.clone())?;
            if let Some(grad_terms) = &known_grad_terms {
                let grad_terms = slice_terms(grad_terms, &tokens);
                let slope = self.projection.cap_slope(&logits.logits);
                let grad_logits =
                    self.kernels
                        .loss_terms_backward(logits, terms.clone(), grad_terms)?;
                self.projection
                    .accumulate(&table, &tokens, grad_logits, slope, &mut grads)?;
            }
            all_terms.push(terms);
        }

        let grads = known_grad_terms.is_some().then_some(grads);
        Ok((host::join(all_terms, 1), grads))
    }

    /// The gradients, for which each block's logits are computed again.
    fn backward(&self, terms: Tensor<2>, grad_terms: Tensor<2>) -> Result<Gradients> {
        let table = self
            .projection
            .padded_table(self.projection.handle.values()?);
        let mut grads = Gradients::default();

        for tokens in self.projection.token_blocks() {
            let logits = self.logits(&table, &tokens)?;
            let terms = slice_terms(&terms, &tokens);
            let grad_terms = slice_terms(&grad_terms, &tokens);
            let slope = self.projection.cap_slope(&logits.logits);
            let grad_logits = self
                .kernels
                .loss_terms_backward(logits, terms, grad_terms)?;
            self.projection
                .accumulate(&table, &tokens, grad_logits, slope, &mut grads)?;
        }
        Ok(grads)
    }

    fn logits(&self, table: &Matrix, tokens: &Range<usize>) -> Result<TokenLogits> {
        Ok(TokenLogits {
            logits: self
                .projection
                .logits(table, tokens, self.kernels.compute_dtype())?,
            vocab: self.projection.vocab,
            targets: self.targets.clone().narrow(0, tokens.start, tokens.len()),
        })
    }
}
