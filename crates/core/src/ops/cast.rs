//! Changing a tensor's type. The gradient is cast back.

use burn::Tensor;
use burn::tensor::DType;

use super::custom::Op;
use crate::{Context, host};

fn cast(x: Tensor<3>, dtype: DType) -> Tensor<3> {
    let own_dtype = x.dtype();
    if own_dtype == dtype {
        return x;
    }
    let (op, [x]) = Op::begin([x], None);
    op.finish(host::cast(x, dtype), move |grad_output| {
        Ok([Some(host::cast(grad_output, own_dtype))])
    })
}

/// `x` in the kernels' compute type.
pub(crate) fn narrow(ctx: &Context, x: Tensor<3>) -> Tensor<3> {
    cast(x, ctx.kernels().compute_dtype())
}

/// `x` in `f32`, which is the only type that a model's own code sees.
pub(crate) fn widen(x: Tensor<3>) -> Tensor<3> {
    cast(x, DType::F32)
}
