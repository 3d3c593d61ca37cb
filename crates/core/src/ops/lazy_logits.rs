//! Logits that may not have been computed yet.
//!
//! The logits are often the largest tensor of a step. Deferring the output layer's product lets
//! cross-entropy compute them a block of tokens at a time.

use burn::Tensor;
use burn::tensor::DType;

use super::linear::{LinearInput, Weight};
use super::param::ParamHandle;
use crate::kernels::{Destination, Matrix};
use crate::logits_form::{LazyLogits, Projection};
use crate::pass::GradientPlacement;
use crate::{Axis, Context, Result, Split, host};

impl Projection {
    /// This rank's shard of the table, flat.
    pub(crate) fn table_values(&self, ctx: &Context) -> Result<Tensor<1>> {
        match &self.frozen_values {
            Some(values) => Ok(values.clone()),
            None => ctx.param_values(&self.table),
        }
    }

    pub(crate) fn table_handle(&self, ctx: &Context) -> ParamHandle {
        let handle = ParamHandle::new(ctx, &self.table, GradientPlacement::Partial);
        match self.frozen_values {
            Some(_) => handle.frozen(),
            None => handle,
        }
    }

    /// `[batch, seq, vocab]` in `f32`, before any soft cap.
    fn product(self, ctx: &Context) -> Result<Tensor<3>> {
        let Some(values) = self.frozen_values else {
            let weight = Weight {
                param: &self.table,
                input_first: false,
                placement: GradientPlacement::Partial,
                groups: None,
            };
            return LinearInput::new(ctx, self.input).matmul(ctx, weight, DType::F32);
        };

        let kernels = ctx.kernels();
        let [batch, seq, width] = self.input.dims();
        let vocab = values.dims()[0] / width;
        let input = Matrix::rows_of(kernels.to_compute_dtype(self.input));
        let table = Matrix::rows_of(values.reshape([vocab, width]));
        let product = kernels.matmul(input, table.transposed(), Destination::New(DType::F32))?;
        Ok(product.reshape([batch, seq, vocab]))
    }
}

impl LazyLogits {
    /// The axis of the vocabulary.
    pub(crate) fn axis(&self) -> Axis {
        match self {
            Self::Computed(split) => split.axis,
            Self::Deferred(projection) => projection.table.axes()[0],
        }
    }

    /// `[batch, seq]`.
    pub(crate) fn token_shape(&self) -> [usize; 2] {
        let [batch, seq, _] = match self {
            Self::Computed(split) => split.tensor.dims(),
            Self::Deferred(projection) => projection.input.dims(),
        };
        [batch, seq]
    }

    /// The same logits, for use in another model's context than `ctx`, which made them.
    pub(crate) fn detached(mut self, ctx: &Context) -> Result<Self> {
        if let Self::Deferred(projection) = &mut self {
            projection.frozen_values = Some(projection.table_values(ctx)?);
        }
        Ok(self)
    }

    /// The logits of the last position alone.
    pub(crate) fn last_position(mut self) -> Self {
        let tensor = match &mut self {
            Self::Computed(split) => &mut split.tensor,
            Self::Deferred(projection) => &mut projection.input,
        };
        let seq = tensor.dims()[1];
        *tensor = tensor.clone().narrow(1, seq - 1, 1);
        self
    }

    /// The logits of some tokens as one sequence. `tokens` are indices into `[batch, seq]` flattened.
    pub(crate) fn of_tokens(mut self, tokens: &[usize]) -> Self {
        let tensor = match &mut self {
            Self::Computed(split) => &mut split.tensor,
            Self::Deferred(projection) => &mut projection.input,
        };
        let [batch, seq, width] = tensor.dims();
        let as_one_sequence = tensor.clone().reshape([1, batch * seq, width]);
        *tensor = host::select(as_one_sequence, 1, tokens);
        self
    }

    /// This rank's shard of the logits, in `f32`.
    pub(crate) fn compute(self, ctx: &Context) -> Result<Split> {
        let axis = self.axis();
        let projection = match self {
            Self::Computed(split) => return Ok(split.into_f32()),
            Self::Deferred(projection) => projection,
        };

        let cap = projection.soft_cap;
        let mut tensor = projection.product(ctx)?;
        if let Some(cap) = cap {
            tensor = soft_cap(tensor, cap);
        }
        Ok(Split { tensor, axis })
    }
}

pub(crate) fn soft_cap<const D: usize>(logits: Tensor<D>, cap: f32) -> Tensor<D> {
    (logits / cap).tanh() * cap
}
