//! Differentiable operations.
//!
//! Each records a node on Burn's tape, and calls the context's `Kernels` for the arithmetic of both passes. None knows
//! which device it runs on. A gradient always has the type of the tensor that it belongs to.

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod cast;
pub(crate) mod custom;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod exchange;
mod junction;
pub(crate) mod linear;
pub(crate) mod loss;
pub(crate) mod norm;
pub(crate) mod param;
pub(crate) mod rope;
#[cfg(test)]
mod tests;

use burn::Tensor;

use crate::host::Values;
use crate::{Axis, Context, Result};

/// Whether two tensors of one shape differ by far more than rounding. Values that are not finite decide nothing.
pub(crate) fn differ<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> bool {
    let (a, b) = (Values::of(a), Values::of(b));
    let size: f64 = a.iter().map(|&a| f64::from(a).powi(2)).sum();
    a.iter()
        .zip(b.iter())
        .map(|(a, b)| f64::from(a - b).powi(2))
        .sum::<f64>()
        > 1e-7 * size
}

pub(crate) fn check_features(ctx: &Context, x: &Tensor<3>, axis: Axis) -> Result<()> {
    if x.dims()[2] == axis.values() {
        return Ok(());
    }
    Err(ctx.mistake(format!(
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
    Ok(mapped
        .try_into()
        .unwrap_or_else(|_| unreachable!("mapping keeps the length")))
}
