//! A low-rank adapter's part in a product with a weight.
//!
//! With `X̃` the input after dropout and `s` the scale:
//!
//! ```text
//! H = s · X̃ · Aᵀ        Y += H · Bᵀ
//! G = s · dY · B        dB += dYᵀ · H        dA += Gᵀ · X̃        dX̃ = G · A
//! ```
//!
//! `Y` and `dX` are added to in place, so an adapter makes no tensor of their size unless it has dropout.

use std::sync::Arc;

use burn::Tensor;
use burn::tensor::DType;

use super::dropout::{ShardOffset, spec_at};
use super::param::ParamHandle;
use crate::factors::Adapter;
use crate::kernels::{Destination, DropoutSpec, Kernels, Matrix, SavedTensor};
use crate::pass::{GradientPlacement, Site};
use crate::{Context, Result, host};

/// One call of one adapter.
pub(super) struct AdapterCall {
    kernels: Arc<dyn Kernels>,
    a: ParamHandle,
    b: ParamHandle,
    rank: usize,
    scale: f32,
    dropout: Option<DropoutSpec>,
    /// `[batch, seq, inputs]`.
    input_shape: [usize; 3],
}

impl AdapterCall {
    /// The gradients of both factors are placed as the weight's own would be.
    pub(super) fn new(
        ctx: &Context,
        adapter: &Adapter,
        placement: GradientPlacement,
        input_shape: [usize; 3],
    ) -> Result<Self> {
        let has_dropout = ctx.is_training() && adapter.spec.dropout > 0.0;
        Ok(Self {
            kernels: ctx.kernels().clone(),
            a: ParamHandle::new(ctx, &adapter.a, placement),
            b: ParamHandle::new(ctx, &adapter.b, placement),
            rank: adapter.spec.rank,
            scale: adapter.spec.scale,
            dropout: has_dropout
                .then(|| dropout_of(ctx, adapter, input_shape))
                .transpose()?,
            input_shape,
        })
    }

    pub(super) fn is_trained(&self) -> bool {
        self.a.is_trained() || self.b.is_trained()
    }

    /// Adds the adapter's product to the flat `y`. Also returns `H`, for the backward pass.
    pub(super) fn forward(&self, x: Tensor<3>, y: Tensor<1>) -> Result<(Tensor<1>, Matrix)> {
        let x = dropped(&*self.kernels, self.dropout.as_ref(), x)?;
        let hidden = self.narrow_product(x, self.factor_a()?.transposed())?;
        let b = self.factor_b()?.transposed();
        let y = self
            .kernels
            .matmul(hidden.clone(), b, Destination::AddTo(y))?;
        Ok((y, hidden))
    }

    /// Hands the factors' gradients to the runtime, and returns `G`. `saved_x` is given if they are trained.
    pub(super) fn backward(
        &self,
        saved_x: Option<SavedTensor>,
        hidden: Matrix,
        grad_y: Matrix,
    ) -> Result<Matrix> {
        let grad_hidden = self.narrow_product(grad_y.clone(), self.factor_b()?)?;

        let kernels = self.kernels.clone();
        self.b.accumulate(move |grad_b| {
            kernels.matmul(
                grad_y.transposed(),
                hidden,
                Destination::accumulating(grad_b, DType::F32),
            )
        })?;

        if let Some(saved_x) = saved_x {
            let kernels = self.kernels.clone();
            let dropout = self.dropout.clone();
            let grad_hidden = grad_hidden.clone();
            self.a.accumulate(move |grad_a| {
                let x = dropped(&*kernels, dropout.as_ref(), saved_x.restore())?;
                kernels.matmul(
                    grad_hidden.transposed(),
                    x,
                    Destination::accumulating(grad_a, DType::F32),
                )
            })?;
        }
        Ok(grad_hidden)
    }

    /// Adds the adapter's share to the flat gradient of the input.
    pub(super) fn add_grad_input(
        &self,
        grad_hidden: Matrix,
        grad_x: Tensor<1>,
    ) -> Result<Tensor<1>> {
        let a = self.factor_a()?;
        let Some(dropout) = &self.dropout else {
            return self
                .kernels
                .matmul(grad_hidden, a, Destination::AddTo(grad_x));
        };
        let grad_dropped = self
            .kernels
            .matmul(grad_hidden, a, Destination::New(grad_x.dtype()))?;
        let own_share = self
            .kernels
            .dropout(dropout, grad_dropped.reshape(self.input_shape))?;
        Ok(grad_x + host::flatten(own_share))
    }

    /// `scale · left · right`, `[tokens, rank]` in the compute type.
    fn narrow_product(&self, left: Matrix, right: Matrix) -> Result<Matrix> {
        let product = self
            .kernels
            .matmul(left, right, Destination::New(DType::F32))?;
        Ok(Matrix {
            values: self.kernels.to_compute_dtype(product * self.scale),
            row_len: self.rank,
            transposed: false,
        })
    }

    /// `[rank, inputs]`.
    fn factor_a(&self) -> Result<Matrix> {
        Ok(Matrix {
            values: self.a.values()?,
            row_len: self.input_shape[2],
            transposed: false,
        })
    }

    /// `[outputs, rank]`.
    fn factor_b(&self) -> Result<Matrix> {
        Ok(Matrix {
            values: self.b.values()?,
            row_len: self.rank,
            transposed: false,
        })
    }
}

/// `x` after any dropout, `[tokens, inputs]`.
fn dropped(kernels: &dyn Kernels, dropout: Option<&DropoutSpec>, x: Tensor<3>) -> Result<Matrix> {
    match dropout {
        Some(spec) => Ok(Matrix::rows_of(kernels.dropout(spec, x)?)),
        None => Ok(Matrix::rows_of(x)),
    }
}

fn dropout_of(
    ctx: &Context,
    adapter: &Adapter,
    [batch, seq, _]: [usize; 3],
) -> Result<DropoutSpec> {
    // Within a parallel region the input has more positions than a whole tensor may have.
    let candidates = [ctx.local_positions(), ctx.context_positions()];
    let positions = candidates
        .into_iter()
        .find(|positions| positions.len() == seq);
    let Some(positions) = positions.filter(|_| batch == ctx.token_shape()[0]) else {
        return Err(ctx.model_error(format!(
            "the dropout of `{}` needs an input with the axes `batch` and `seq`; set lora.dropout to 0",
            adapter.a.path()
        )));
    };

    let input = adapter.a.axes()[1];
    let offset = ShardOffset {
        position: positions.start,
        column: ctx.runtime().share(input).values(input).start,
    };
    let site = Site::of_adapter(ctx.part.index, adapter.a.index());
    Ok(spec_at(ctx, site, seq, adapter.spec.dropout, offset))
}
