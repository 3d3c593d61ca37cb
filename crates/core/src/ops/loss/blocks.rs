//! The output layer and the softmax together, a block of tokens at a time, so that no whole logits exist.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::{DType, Int};

use crate::engine::GradientPlacement;
use crate::kernels::{Destination, Kernels, LogitsBlocks, Matrix, TokenLogits};
use crate::logits::Projection;
use crate::ops::param::Handle;
use crate::{Context, Result, host};

struct Head {
    kernels: Arc<dyn Kernels>,
    /// `[tokens, width]`, in the compute type.
    input: Tensor<2>,
    targets: Tensor<1, Int>,
    vocab: usize,
    blocks: LogitsBlocks,
    cap: Option<f32>,
    needs_grad_input: bool,
    needs_grad_table: bool,
}

#[derive(Default)]
struct Gradients {
    /// Flat, for each block.
    input: Vec<Tensor<1>>,
    /// Flat, with the rows of any padding.
    table: Option<Tensor<1>>,
}

/// The columns of `[2, tokens]` that belong to a block.
fn of_block(terms: &Tensor<2>, rows: &Range<usize>) -> Tensor<2> {
    terms.clone().narrow(1, rows.start, rows.len())
}

impl Head {
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let tokens = self.input.dims()[0];
        (0..tokens)
            .step_by(self.blocks.tokens)
            .map(move |start| start..tokens.min(start + self.blocks.tokens))
    }

    /// The table, with a row of zeros for each column of padding.
    fn padded_table(&self, values: Tensor<1>) -> Matrix {
        let width = self.input.dims()[1];
        let values = host::place(
            self.kernels.narrow(values),
            0,
            0..self.vocab * width,
            self.blocks.columns * width,
        );
        Matrix {
            values,
            row_len: width,
            transposed: false,
        }
    }

    fn input_of(&self, rows: &Range<usize>) -> Matrix {
        Matrix::rows_of(self.input.clone().narrow(0, rows.start, rows.len()))
    }

    fn logits(&self, table: &Matrix, rows: &Range<usize>) -> Result<TokenLogits> {
        // The soft cap is a few plain Burn operations, which would each round to a narrower type.
        let dtype = if self.cap.is_some() {
            DType::F32
        } else {
            self.kernels.compute_dtype()
        };
        let logits = self.kernels.matmul(
            self.input_of(rows),
            table.clone().transposed(),
            Destination::New(dtype),
        )?;
        let mut logits = logits.reshape([rows.len(), self.blocks.columns]);
        if let Some(cap) = self.cap {
            logits = (logits / cap).tanh() * cap;
        }
        Ok(TokenLogits {
            logits,
            vocab: self.vocab,
            targets: self.targets.clone().narrow(0, rows.start, rows.len()),
        })
    }

    /// Adds one block's part to `gradients`. The logits' memory is reused for their gradient.
    fn backward_block(
        &self,
        table: &Matrix,
        rows: &Range<usize>,
        logits: TokenLogits,
        [terms, grad_terms]: [Tensor<2>; 2],
        gradients: &mut Gradients,
    ) -> Result<()> {
        let cap_slope = self
            .cap
            .map(|cap| 1.0 - (logits.logits.clone() / cap).square());
        let mut grad_logits = self
            .kernels
            .loss_terms_backward(logits, terms, grad_terms)?;
        if let Some(slope) = cap_slope {
            grad_logits = grad_logits * slope;
        }
        let grad_logits = Matrix::rows_of(self.kernels.narrow(grad_logits));
        if self.needs_grad_input {
            gradients.input.push(self.kernels.matmul(
                grad_logits.clone(),
                table.clone(),
                Destination::New(DType::F32),
            )?);
        }
        if self.needs_grad_table {
            let sum = Destination::accumulating(gradients.table.take(), DType::F32);
            gradients.table = Some(self.kernels.matmul(
                grad_logits.transposed(),
                self.input_of(rows),
                sum,
            )?);
        }
        Ok(())
    }

    /// The terms `[2, tokens]`. If their gradient is known, also the backward pass, while each block's logits exist.
    fn forward(
        &self,
        table: Tensor<1>,
        known_gradient: Option<Tensor<2>>,
    ) -> Result<(Tensor<2>, Option<Gradients>)> {
        let table = self.padded_table(table);
        let mut all_terms = Vec::new();
        let mut gradients = Gradients::default();
        for rows in self.ranges() {
            let logits = self.logits(&table, &rows)?;
            let terms = self.kernels.loss_terms(logits.clone())?;
            if let Some(grad_terms) = &known_gradient {
                self.backward_block(
                    &table,
                    &rows,
                    logits,
                    [terms.clone(), of_block(grad_terms, &rows)],
                    &mut gradients,
                )?;
            }
            all_terms.push(terms);
        }
        Ok((host::join(all_terms, 1), known_gradient.map(|_| gradients)))
    }

    /// Computes each block's logits again.
    fn backward(
        &self,
        table: Tensor<1>,
        terms: Tensor<2>,
        grad_terms: Tensor<2>,
    ) -> Result<Gradients> {
        let table = self.padded_table(table);
        let mut gradients = Gradients::default();
        for rows in self.ranges() {
            let logits = self.logits(&table, &rows)?;
            let block_terms = [of_block(&terms, &rows), of_block(&grad_terms, &rows)];
            self.backward_block(&table, &rows, logits, block_terms, &mut gradients)?;
        }
        Ok(gradients)
    }
}

/// The terms of cross-entropy for all tokens, `[2, 1, tokens]`. `known_gradient` must be the gradient that they will get.
pub(super) fn loss_terms(
    ctx: &Context,
    Projection { input, table, cap }: Projection,
    targets: Tensor<1, Int>,
    blocks: LogitsBlocks,
    known_gradient: Option<Tensor<2>>,
) -> Result<Tensor<3>> {
    let shape @ [.., width] = input.dims();
    let (op, handle, input, table) = Handle::begin(ctx, input, &table, GradientPlacement::Partial)?;
    let head = Head {
        kernels: ctx.kernels().clone(),
        input: ctx.kernels().narrow(input).flatten(0, 1),
        targets,
        vocab: table.dims()[0] / width,
        blocks,
        cap,
        needs_grad_input: op.tracks(0),
        needs_grad_table: handle.is_trained(),
    };
    let (terms, ready_gradients) = head.forward(table, known_gradient)?;
    Ok(
        op.finish(terms.clone().unsqueeze_dim(1), move |grad_terms| {
            let gradients = match ready_gradients {
                Some(gradients) => gradients,
                None => head.backward(handle.values()?, terms, grad_terms.flatten(0, 1))?,
            };
            if let Some(padded) = gradients.table {
                let is_padded = head.blocks.columns > head.vocab;
                handle.add(if is_padded {
                    padded.narrow(0, 0, head.vocab * width)
                } else {
                    padded
                })?;
            }
            Ok([head
                .needs_grad_input
                .then(|| host::join(gradients.input, 0).reshape(shape))])
        }),
    )
}
