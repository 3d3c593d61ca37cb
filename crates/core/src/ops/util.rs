//! Small helpers for the layers and for the checks on a model's code.

use burn::Tensor;
use burn::tensor::DType;

use crate::host::Values;
use crate::{Axis, Context, Result};

/// A relative distance between two `f32` results that is far more than their rounding.
const ROUNDING: f64 = 3.16e-4;

/// [`ROUNDING`] for results that passed through `dtype`. Products of other sizes may add in another
/// order, which 16-bit values show far more.
pub(crate) fn rounding_in(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => ROUNDING,
        _ => 100.0 * ROUNDING,
    }
}

/// Whether any token's values differ by more than `tolerance` times the largest token's norm.
/// Values that are not finite decide nothing.
pub(crate) fn any_token_differs(a: Tensor<3>, b: Tensor<3>, tolerance: f64) -> bool {
    let largest_squared_norm = |x: Tensor<3>| {
        let by_token = Values::of(x.square().sum_dim(2));
        by_token
            .iter()
            .copied()
            .max_by(|a, b| a.abs().total_cmp(&b.abs()))
            .map_or(0.0, f64::from)
    };
    largest_squared_norm(a.clone() - b) > tolerance.powi(2) * largest_squared_norm(a)
}

/// Whether two tensors of one shape differ by far more than rounding.
pub(crate) fn differ<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> bool {
    differ_by(a, b, ROUNDING)
}

/// Whether `‖a − b‖ > tolerance · ‖a‖`. Values that are not finite decide nothing.
pub(crate) fn differ_by<const D: usize>(a: Tensor<D>, b: Tensor<D>, tolerance: f64) -> bool {
    let a = Values::of(a);
    let b = Values::of(b);

    let mut squared_norm = 0.0;
    let mut squared_distance = 0.0;
    for (&a, &b) in a.iter().zip(b.iter()) {
        squared_norm += f64::from(a).powi(2);
        squared_distance += f64::from(a - b).powi(2);
    }
    squared_distance > tolerance.powi(2) * squared_norm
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
