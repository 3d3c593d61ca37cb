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
use burn::tensor::{DType, Int};

use crate::kernels::{Destination, Kernels, LogitsBlocks, Matrix, TokenLogits};
use crate::ops::custom::Op;
use crate::ops::lazy_logits::{Projection, soft_cap};
use crate::ops::param::ParamHandle;
use crate::pass::GradientPlacement;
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
    let [batch, seq, width] = projection.input.dims();
    let handle = ParamHandle::new(ctx, &projection.table, GradientPlacement::Partial);
    let (op, [input]) = Op::begin_with_params(ctx, [projection.input], handle.is_trained());
    let table = ctx.param_values(&projection.table)?;

    let loss = BlockedLoss {
        kernels: ctx.kernels().clone(),
        input: ctx.kernels().to_compute_dtype(input).flatten(0, 1),
        targets,
        vocab: table.dims()[0] / width,
        blocks,
        soft_cap: projection.soft_cap,
        needs_grad_input: op.tracks(0),
        needs_grad_table: handle.is_trained(),
    };
    let (terms, early_grads) = loss.forward(table, known_grad_terms)?;

    let output = terms.clone().unsqueeze_dim(1);
    Ok(op.finish(output, move |grad_terms| {
        let grads = match early_grads {
            Some(grads) => grads,
            None => loss.backward(handle.values()?, terms, grad_terms.flatten(0, 1))?,
        };

        if let Some(mut grad_table) = grads.table {
            let is_padded = loss.blocks.columns > loss.vocab;
            if is_padded {
                grad_table = grad_table.narrow(0, 0, loss.vocab * width);
            }
            handle.add(grad_table)?;
        }

        if !loss.needs_grad_input {
            return Ok([None]);
        }
        let grad_input = host::join(grads.input, 0).reshape([batch, seq, width]);
        Ok([Some(grad_input)])
    }))
}

struct BlockedLoss {
    kernels: Arc<dyn Kernels>,
    /// `[tokens, width]`, in the compute type.
    input: Tensor<2>,
    /// `[tokens]`.
    targets: Tensor<1, Int>,
    /// The number of ids on this rank, without padding.
    vocab: usize,
    blocks: LogitsBlocks,
    soft_cap: Option<f32>,
    needs_grad_input: bool,
    needs_grad_table: bool,
}

/// The gradients of the blocks so far.
#[derive(Default)]
struct Gradients {
    /// One flat tensor for each block.
    input: Vec<Tensor<1>>,
    /// The sum over the blocks: flat, and with the rows of any padding.
    table: Option<Tensor<1>>,
}

impl BlockedLoss {
    /// The terms `[2, tokens]`, and the gradients too if `known_grad_terms` is given.
    fn forward(
        &self,
        table: Tensor<1>,
        known_grad_terms: Option<Tensor<2>>,
    ) -> Result<(Tensor<2>, Option<Gradients>)> {
        let table = self.padded_table(table);
        let mut all_terms = Vec::new();
        let mut grads = Gradients::default();

        for tokens in self.token_blocks() {
            let logits = self.logits(&table, &tokens)?;
            let terms = self.kernels.loss_terms(logits.clone())?;
            if let Some(grad_terms) = &known_grad_terms {
                let grad_terms = slice_terms(grad_terms, &tokens);
                let grad_logits = self.grad_logits(logits, terms.clone(), grad_terms)?;
                self.accumulate(&table, &tokens, grad_logits, &mut grads)?;
            }
            all_terms.push(terms);
        }

        let grads = known_grad_terms.is_some().then_some(grads);
        Ok((host::join(all_terms, 1), grads))
    }

    /// The gradients, for which each block's logits are computed again.
    fn backward(
        &self,
        table: Tensor<1>,
        terms: Tensor<2>,
        grad_terms: Tensor<2>,
    ) -> Result<Gradients> {
        let table = self.padded_table(table);
        let mut grads = Gradients::default();

        for tokens in self.token_blocks() {
            let logits = self.logits(&table, &tokens)?;
            let terms = slice_terms(&terms, &tokens);
            let grad_terms = slice_terms(&grad_terms, &tokens);
            let grad_logits = self.grad_logits(logits, terms, grad_terms)?;
            self.accumulate(&table, &tokens, grad_logits, &mut grads)?;
        }
        Ok(grads)
    }

    fn token_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let tokens = self.input.dims()[0];
        let block_len = self.blocks.tokens;
        (0..tokens)
            .step_by(block_len)
            .map(move |start| start..tokens.min(start + block_len))
    }

    /// The table as `[columns, width]`, with a row of zeros for each padding column of the logits.
    fn padded_table(&self, table: Tensor<1>) -> Matrix {
        let width = self.input.dims()[1];
        let table = self.kernels.to_compute_dtype(table);
        Matrix {
            values: host::place(table, 0, 0..self.vocab * width, self.blocks.columns * width),
            row_len: width,
            transposed: false,
        }
    }

    /// `[tokens, width]`.
    fn input_rows(&self, tokens: &Range<usize>) -> Matrix {
        Matrix::rows_of(self.input.clone().narrow(0, tokens.start, tokens.len()))
    }

    /// One block's logits, `[tokens, columns]`.
    fn logits(&self, table: &Matrix, tokens: &Range<usize>) -> Result<TokenLogits> {
        // The soft cap is a few plain Burn operations, which would each round to a 16-bit type.
        let dtype = match self.soft_cap {
            Some(_) => DType::F32,
            None => self.kernels.compute_dtype(),
        };
        let input = self.input_rows(tokens);
        let table = table.clone().transposed();
        let logits = self.kernels.matmul(input, table, Destination::New(dtype))?;

        let mut logits = logits.reshape([tokens.len(), self.blocks.columns]);
        if let Some(cap) = self.soft_cap {
            logits = soft_cap(logits, cap);
        }
        Ok(TokenLogits {
            logits,
            vocab: self.vocab,
            targets: self.targets.clone().narrow(0, tokens.start, tokens.len()),
        })
    }

    /// The gradient of one block's logits before any soft cap. It takes over the logits' memory.
    fn grad_logits(
        &self,
        logits: TokenLogits,
        terms: Tensor<2>,
        grad_terms: Tensor<2>,
    ) -> Result<Matrix> {
        // The derivative of `y = cap * tanh(x / cap)` is `1 - (y / cap)²`.
        let cap_slope = self
            .soft_cap
            .map(|cap| 1.0 - (logits.logits.clone() / cap).square());

        let mut grad_logits = self
            .kernels
            .loss_terms_backward(logits, terms, grad_terms)?;
        if let Some(slope) = cap_slope {
            grad_logits = grad_logits * slope;
        }
        Ok(Matrix::rows_of(self.kernels.to_compute_dtype(grad_logits)))
    }

    /// Adds one block's gradients of the input and of the table to `grads`.
    fn accumulate(
        &self,
        table: &Matrix,
        tokens: &Range<usize>,
        grad_logits: Matrix,
        grads: &mut Gradients,
    ) -> Result<()> {
        // dInput = dLogits · table.
        if self.needs_grad_input {
            let destination = Destination::New(DType::F32);
            let grad_input =
                self.kernels
                    .matmul(grad_logits.clone(), table.clone(), destination)?;
            grads.input.push(grad_input);
        }

        // dTable += dLogitsᵀ · input.
        if self.needs_grad_table {
            let input = self.input_rows(tokens);
            let destination = Destination::accumulating(grads.table.take(), DType::F32);
            let grad_table = self
                .kernels
                .matmul(grad_logits.transposed(), input, destination)?;
            grads.table = Some(grad_table);
        }
        Ok(())
    }
}

/// The columns of a `[2, tokens]` tensor that belong to one block.
fn slice_terms(terms: &Tensor<2>, tokens: &Range<usize>) -> Tensor<2> {
    terms.clone().narrow(1, tokens.start, tokens.len())
}
