//! Products with a weight, and biases.

use std::cell::OnceCell;

use burn::Tensor;
use burn::tensor::DType;

use super::custom::Op;
use super::junction::Junction;
use super::param::Handle;
use crate::engine::GradientPlacement;
use crate::kernels::{Destination, Matrix, SavedTensor};
use crate::{Context, Param, Result};

/// The weight of a product.
#[derive(Clone, Copy)]
pub(crate) struct Weight<'a> {
    pub param: &'a Param,
    /// Whether it is stored `[input, output]`, and not `[output, input]`.
    pub input_first: bool,
    pub placement: GradientPlacement,
}

/// The input of one or more products. They cast and save it once, and add their parts of its gradient in place.
pub(crate) struct Input {
    /// Untracked, and in the compute type.
    values: Tensor<3>,
    /// The type that it came in, and so that of its gradient.
    dtype: DType,
    saved: OnceCell<SavedTensor>,
    /// Holds its flat gradient so far.
    junction: Junction<Tensor<1>>,
}

impl Input {
    pub(crate) fn new(ctx: &Context, x: Tensor<3>) -> Self {
        let shape = x.dims();
        let (op, [x]) = Op::begin([x], None);
        let junction = Junction::finish(op, &x, move |sum: Option<Tensor<1>>| {
            Ok([sum.map(|sum| sum.reshape(shape))])
        });
        Self {
            dtype: x.dtype(),
            values: ctx.kernels().narrow(x),
            saved: OnceCell::new(),
            junction,
        }
    }

    /// Its product with `weight`, in the type `output_dtype`.
    pub(crate) fn times(
        &self,
        ctx: &Context,
        weight: Weight,
        output_dtype: DType,
    ) -> Result<Tensor<3>> {
        let Weight {
            param,
            input_first,
            placement,
        } = weight;
        let kernels = ctx.kernels().clone();
        let (op, handle, _, values) =
            Handle::begin(ctx, self.junction.stand_in.clone(), param, placement)?;
        let [batch, seq, inputs] = self.values.dims();
        let outputs = values.dims()[0] / inputs;
        // The weight as `[inputs, outputs]`, however it is stored.
        let as_matrix = move |values| Matrix {
            values,
            row_len: if input_first { outputs } else { inputs },
            transposed: !input_first,
        };
        let y = kernels.matmul(
            Matrix::rows_of(self.values.clone()),
            as_matrix(values),
            Destination::New(output_dtype),
        )?;

        let save_input = || {
            self.saved
                .get_or_init(|| op.save(ctx, self.values.clone()))
                .clone()
        };
        let saved_input = handle.is_trained().then(save_input);
        let input_gradient = op.tracks(0).then(|| self.junction.contributor());
        let input_dtype = self.dtype;
        Ok(op.finish(y.reshape([batch, seq, outputs]), move |grad_y| {
            let grad_y = Matrix::rows_of(kernels.narrow(grad_y));

            // dX += dY · Wᵀ.
            let grad_stand_in = match input_gradient {
                Some(input_gradient) => input_gradient.contribute(|sum| {
                    let weight = as_matrix(handle.values()?).transposed();
                    kernels.matmul(
                        grad_y.clone(),
                        weight,
                        Destination::accumulating(sum, input_dtype),
                    )
                })?,
                None => [None],
            };

            // dW += Xᵀ · dY, or its transpose, in place and in `f32`. A zero-bubble schedule runs this later.
            if let Some(x) = saved_input {
                handle.accumulate(move |sum| {
                    let x = Matrix::rows_of(x.restore());
                    let [left, right] = if input_first {
                        [x, grad_y]
                    } else {
                        [grad_y, x]
                    };
                    kernels.matmul(
                        left.transposed(),
                        right,
                        Destination::accumulating(sum, DType::F32),
                    )
                })?;
            }
            Ok(grad_stand_in)
        }))
    }
}

pub(crate) fn add_bias(
    ctx: &Context,
    x: Tensor<3>,
    bias: Option<&Param>,
    placement: GradientPlacement,
) -> Result<Tensor<3>> {
    let Some(bias) = bias else { return Ok(x) };
    let (op, handle, x, bias) = Handle::begin(ctx, x, bias, placement)?;
    let output = ctx.kernels().add_bias(x, bias)?;
    Ok(op.finish(output, move |grad_output| {
        handle.add_rows(grad_output.clone().flatten(0, 1))?;
        Ok([Some(grad_output)])
    }))
}
