//! Small helpers for the layers and for the checks on a model's code.

use burn::Tensor;

use crate::host::Values;
use crate::{Axis, Context, Result};

/// Whether two tensors of one shape differ by far more than rounding. Values that are not finite
/// decide nothing.
pub(crate) fn differ<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> bool {
    let a = Values::of(a);
    let b = Values::of(b);

    let mut squared_norm = 0.0;
    let mut squared_distance = 0.0;
    for (&a, &b) in a.iter().zip(b.iter()) {
        squared_norm += f64::from(a).powi(2);
        squared_distance += f64::from(a - b).powi(2);
    }
    squared_distance > 1e-7 * squared_norm
}

/// Checks that the last dimension of `x` has the whole length of `axis`.
pub(crate) fn check_features(ctx: &Context, x: &Tensor<3>, axis: Axis) -> Result<()> {
    if x.dims()[2] == axis.values() {
        return Ok(());
    }
    Err(ctx.model_error(format!(
        "a tensor of shape {:?} was given where the last axis must be {axis}",
        x.dims()
    )))
}

/// `array::try_map`, which is not stable yet.
pub(crate) fn try_map<T, U, const N: usize>(
    items: [T; N],
    map: impl FnMut(T) -> Result<U>,
) -> Result<[U; N]> {
    let mapped: Vec<U> = items.into_iter().map(map).collect::<Result<_>>()?;
    match mapped.try_into() {
        Ok(array) => Ok(array),
        Err(_) => unreachable!("mapping keeps the length"),
    }
}
