//! Changing a tensor's type. The gradient is cast back.

use burn::Tensor;
use burn::tensor::DType;

use super::custom::Op;
use crate::{Context, Split, host};

/// `x` in the kernels' compute type.
pub(crate) fn to_compute_dtype(ctx: &Context, x: Tensor<3>) -> Tensor<3> {
    cast(x, ctx.kernels().compute_dtype())
}

/// `x` in `f32`, which is the only type that a model's own code sees.
pub(crate) fn to_f32(x: Tensor<3>) -> Tensor<3> {
    cast(x, DType::F32)
}

fn cast(x: Tensor<3>, dtype: DType) -> Tensor<3> {
    let input_dtype = x.dtype();
    if input_dtype == dtype {
        return x;
    }

    let (op, [x]) = Op::begin([x]);
    op.finish(host::cast(x, dtype), move |grad_output| {
        Ok([Some(host::cast(grad_output, input_dtype))])
    })
}

impl Split {
    /// `[batch, seq, entries, width]`, in `f32`.
    pub(crate) fn into_entries(self) -> Tensor<4> {
        let [batch, seq, values] = self.tensor.dims();
        let width = self.axis.width();
        to_f32(self.tensor).reshape([batch, seq, values / width, width])
    }

    pub(crate) fn into_f32(self) -> Self {
        Self {
            tensor: to_f32(self.tensor),
            axis: self.axis,
        }
    }
}
