//! Products with a weight, and biases.
//!
//! With the weight `W` seen as `[inputs, outputs]`:
//!
//! ```text
//! Y = X · W        dX += dY · Wᵀ        dW += Xᵀ · dY
//! ```
//!
//! Both gradients are accumulated in place by the product itself. `dW` is a separate job for the
//! runtime, so that a zero-bubble schedule can run it later than `dX`. A weight's adapter
//! joins all three here.

use std::cell::OnceCell;

use burn::Tensor;
use burn::tensor::DType;

use super::adapter::AdapterCall;
use super::custom::Op;
use super::junction::Junction;
use super::param::ParamHandle;
use crate::kernels::{Destination, Kernels, Matrix, RowGroups, SavedTensor};
use crate::pass::GradientPlacement;
use crate::{Context, Param, Result};

/// The weight of a product.
#[derive(Clone, Copy)]
pub(crate) struct Weight<'a> {
    pub param: &'a Param,
    /// Whether the weight is stored `[inputs, outputs]`, and not `[outputs, inputs]`.
    pub input_first: bool,
    pub placement: GradientPlacement,
    /// For the stacked weights of experts, the rows of the input that each expert takes.
    pub groups: Option<&'a RowGroups>,
}

/// The input of one or more products, such as those for queries, keys and values. The products
/// share one cast of the input, one saved copy and one gradient.
pub(crate) struct LinearInput {
    /// `[batch, seq, inputs]`, untracked and in the compute type.
    values: Tensor<3>,
    /// The type that the input came in, which its gradient must have too.
    dtype: DType,
    saved: OnceCell<SavedTensor>,
    /// Collects the input's gradient, flat.
    junction: Junction<Tensor<1>>,
}

impl LinearInput {
    pub(crate) fn new(ctx: &Context, x: Tensor<3>) -> Self {
        let shape = x.dims();
        let (op, [x]) = Op::begin([x]);
        let junction = Junction::finish(op, &x.device(), move |grad_x: Option<Tensor<1>>| {
            Ok([grad_x.map(|grad_x| grad_x.reshape(shape))])
        });

        Self {
            dtype: x.dtype(),
            values: ctx.kernels().to_compute_dtype(x),
            saved: OnceCell::new(),
            junction,
        }
    }

    /// The input's product with `weight`, `[batch, seq, outputs]`.
    pub(crate) fn matmul(
        &self,
        ctx: &Context,
        weight: Weight,
        output_dtype: DType,
    ) -> Result<Tensor<3>> {
        let kernels = ctx.kernels().clone();
        let handle = ParamHandle::new(ctx, weight.param, weight.placement);
        let adapter = match ctx.part.adapters.get(&weight.param.index()) {
            Some(adapter) => Some(AdapterCall::new(
                ctx,
                adapter,
                weight.placement,
                self.values.dims(),
            )?),
            None => None,
        };
        let is_trained =
            handle.is_trained() || adapter.as_ref().is_some_and(AdapterCall::is_trained);
        let stand_in = self.junction.stand_in.clone();
        let (op, _) = Op::begin_with_params(ctx, [stand_in], is_trained);

        let weight_values = ctx.param_values(weight.param)?;
        let [batch, seq, inputs] = self.values.dims();
        let groups = weight.groups.cloned();
        let matrices = groups.as_ref().map_or(1, |groups| groups.ranges().len());
        let outputs = weight_values.dims()[0] / matrices / inputs;
        let input_first = weight.input_first;
        // The weight as `[inputs, outputs]`, however it is stored.
        let weight_matrix = move |values| Matrix {
            values,
            row_len: if input_first { outputs } else { inputs },
            transposed: !input_first,
        };

        let x = Matrix::rows_of(self.values.clone()); // [tokens, inputs]
        let mut y = times_weight(
            &*kernels,
            x,
            weight_matrix(weight_values),
            groups.as_ref(),
            Destination::New(output_dtype),
        )?;
        let mut adapter_and_hidden = None;
        if let Some(adapter) = adapter {
            let hidden;
            (y, hidden) = adapter.forward(self.values.clone(), y)?;
            adapter_and_hidden = Some((adapter, hidden));
        }
        let y = y.reshape([batch, seq, outputs]);

        let saved_x = is_trained.then(|| self.save_once(ctx, &op));
        let grad_x_contributor = op.tracks(0).then(|| self.junction.contributor());
        let input_dtype = self.dtype;
        Ok(op.finish(y, move |grad_y| {
            let grad_y = Matrix::rows_of(kernels.to_compute_dtype(grad_y)); // [tokens, outputs]

            let mut adapter_and_grad = None;
            if let Some((adapter, hidden)) = adapter_and_hidden {
                let grad_hidden = adapter.backward(saved_x.clone(), hidden, grad_y.clone())?;
                adapter_and_grad = Some((adapter, grad_hidden));
            }

            // dX += dY · Wᵀ.
            let mut grad_stand_in = None;
            if let Some(contributor) = grad_x_contributor {
                grad_stand_in = contributor.contribute(|grad_x| {
                    let weight = weight_matrix(handle.values()?);
                    let destination = Destination::accumulating(grad_x, input_dtype);
                    let grad_x = times_weight(
                        &*kernels,
                        grad_y.clone(),
                        weight.transposed(),
                        groups.as_ref(),
                        destination,
                    )?;
                    match adapter_and_grad {
                        Some((adapter, grad_hidden)) => adapter.add_grad_input(grad_hidden, grad_x),
                        None => Ok(grad_x),
                    }
                })?;
            }

            // dW += Xᵀ · dY in `f32`, or the transpose of that for a weight stored output first.
            if let Some(saved_x) = saved_x {
                handle.accumulate(move |grad_weight| {
                    let x = saved_x.into_operand();
                    let destination = Destination::accumulating(grad_weight, DType::F32);
                    let (left, right) = if input_first {
                        (x, grad_y)
                    } else {
                        (grad_y, x)
                    };
                    match &groups {
                        Some(groups) => {
                            kernels.grouped_weight_gradient(left, right, groups, destination)
                        }
                        None => kernels.matmul(left.transposed(), right, destination),
                    }
                })?;
            }
            Ok([grad_stand_in])
        }))
    }

    fn save_once(&self, ctx: &Context, op: &Op<1>) -> SavedTensor {
        let saved = self.saved.get_or_init(|| op.save(ctx, self.values.clone()));
        saved.clone()
    }
}

fn times_weight(
    kernels: &dyn Kernels,
    x: Matrix,
    weight: Matrix,
    groups: Option<&RowGroups>,
    destination: Destination,
) -> Result<Tensor<1>> {
    match groups {
        Some(groups) => kernels.grouped_matmul(x, weight, groups, destination),
        None => kernels.matmul(x, weight, destination),
    }
}

/// Adds `bias`, if there is one, to each token of `x`.
pub(crate) fn add_bias(
    ctx: &Context,
    x: Tensor<3>,
    bias: Option<&Param>,
    placement: GradientPlacement,
) -> Result<Tensor<3>> {
    let Some(bias) = bias else { return Ok(x) };

    let handle = ParamHandle::new(ctx, bias, placement);
    let (op, [x]) = Op::begin_with_params(ctx, [x], handle.is_trained());
    let output = ctx.kernels().add_bias(x, ctx.param_values(bias)?)?;

    Ok(op.finish(output, move |grad_output| {
        handle.add_rows(grad_output.clone().flatten(0, 1))?;
        Ok([Some(grad_output)])
    }))
}
