//! The output layer, a block of tokens at a time, for losses in which the whole logits never exist.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::DType;

use crate::kernels::{Destination, Kernels, LogitsBlocks, Matrix};
use crate::logits_form::Projection;
use crate::ops::custom::{InputGradients, Op};
use crate::ops::lazy_logits::soft_cap;
use crate::ops::param::ParamHandle;
use crate::{Context, Result, host};

pub(super) struct BlockedProjection {
    kernels: Arc<dyn Kernels>,
    pub handle: ParamHandle,
    /// `[tokens, width]`, in the compute type.
    input: Tensor<2>,
    /// `[batch, seq, width]`.
    input_shape: [usize; 3],
    /// The number of ids on this rank, without padding.
    pub vocab: usize,
    blocks: LogitsBlocks,
    soft_cap: Option<f32>,
    needs_grad_input: bool,
}

/// The gradients of the blocks so far.
#[derive(Default)]
pub(super) struct Gradients {
    /// One flat tensor for each block.
    input: Vec<Tensor<1>>,
    /// The sum over the blocks: flat, and with the rows of any padding.
    table: Option<Tensor<1>>,
}

impl BlockedProjection {
    /// Starts an operation on `projection`. Also returns its table, as [`Self::padded_table`] gives it.
    pub(super) fn begin(
        ctx: &Context,
        projection: Projection,
        blocks: LogitsBlocks,
    ) -> Result<(Op<1>, Self, Matrix)> {
        let input_shape = projection.input.dims();
        let handle = projection.table_handle(ctx);
        let table = projection.table_values(ctx)?;
        let (op, [input]) = Op::begin_with_params(ctx, [projection.input], handle.is_trained());

        let blocked = Self {
            kernels: ctx.kernels().clone(),
            handle,
            input: ctx.kernels().to_compute_dtype(input).flatten(0, 1),
            input_shape,
            vocab: table.dims()[0] / input_shape[2],
            blocks,
            soft_cap: projection.soft_cap,
            needs_grad_input: op.tracks(0),
        };
        let table = blocked.padded_table(table);
        Ok((op, blocked, table))
    }

    pub(super) fn token_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let tokens = self.input.dims()[0];
        let block_len = self.blocks.tokens;
        (0..tokens)
            .step_by(block_len)
            .map(move |start| start..tokens.min(start + block_len))
    }

    /// The table as `[columns, width]`, with a row of zeros for each padding column of the logits.
    pub(super) fn padded_table(&self, table: Tensor<1>) -> Matrix {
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

    /// One block's logits, `[tokens, columns]`, in `dtype` or in `f32`.
    pub(super) fn logits(
        &self,
        table: &Matrix,
        tokens: &Range<usize>,
        dtype: DType,
    ) -> Result<Tensor<2>> {
        // The soft cap is a few plain Burn operations, which would each round to a 16-bit type.
        let dtype = match self.soft_cap {
            Some(_) => DType::F32,
            None => dtype,
        };
        let input = self.input_rows(tokens);
        let table = table.clone().transposed();
        let logits = self.kernels.matmul(input, table, Destination::New(dtype))?;

        let logits = logits.reshape([tokens.len(), self.blocks.columns]);
        Ok(match self.soft_cap {
            Some(cap) => soft_cap(logits, cap),
            None => logits,
        })
    }

    /// The derivative of the soft cap at these `logits`, if there is a cap. That of `y = cap * tanh(x / cap)`
    /// is `1 - (y / cap)²`.
    pub(super) fn cap_slope(&self, logits: &Tensor<2>) -> Option<Tensor<2>> {
        self.soft_cap
            .map(|cap| 1.0 - (logits.clone() / cap).square())
    }

    /// Adds one block's gradients of the input and of the table to `grads`.
    pub(super) fn accumulate(
        &self,
        table: &Matrix,
        tokens: &Range<usize>,
        mut grad_logits: Tensor<2>,
        cap_slope: Option<Tensor<2>>,
        grads: &mut Gradients,
    ) -> Result<()> {
        if let Some(slope) = cap_slope {
            grad_logits = grad_logits * slope;
        }
        let grad_logits = Matrix::rows_of(self.kernels.to_compute_dtype(grad_logits));

        // dInput = dLogits · table.
        if self.needs_grad_input {
            let destination = Destination::New(DType::F32);
            let grad_input =
                self.kernels
                    .matmul(grad_logits.clone(), table.clone(), destination)?;
            grads.input.push(grad_input);
        }

        // dTable += dLogitsᵀ · input.
        if self.handle.is_trained() {
            let input = self.input_rows(tokens);
            let destination = Destination::accumulating(grads.table.take(), DType::F32);
            let grad_table = self
                .kernels
                .matmul(grad_logits.transposed(), input, destination)?;
            grads.table = Some(grad_table);
        }
        Ok(())
    }

    /// Hands the table's gradient to the runtime, and returns the input's.
    pub(super) fn deliver(&self, grads: Gradients) -> InputGradients<1> {
        if let Some(mut grad_table) = grads.table {
            let is_padded = self.blocks.columns > self.vocab;
            if is_padded {
                grad_table = grad_table.narrow(0, 0, self.vocab * self.input_shape[2]);
            }
            self.handle.add(grad_table)?;
        }

        if !self.needs_grad_input {
            return Ok([None]);
        }
        Ok([Some(host::join(grads.input, 0).reshape(self.input_shape))])
    }
}

/// The columns of a `[terms, tokens]` tensor that belong to one block.
pub(super) fn slice_terms(terms: &Tensor<2>, tokens: &Range<usize>) -> Tensor<2> {
    terms.clone().narrow(1, tokens.start, tokens.len())
}
