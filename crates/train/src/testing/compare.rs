//! Whether two sets of tensors agree to rounding.

use std::collections::BTreeMap;

use crate::error::{Error, Result};

/// Of each tensor's own norm.
const RELATIVE_TOLERANCE: f64 = 1e-4;
/// Of the norm of all tensors together. It lets a tensor pass that is zero but for rounding.
const GLOBAL_TOLERANCE: f64 = 1e-7;

/// Whole tensors, flat, by name.
pub type Tensors = BTreeMap<String, Vec<f32>>;

/// Checks that `‖got − reference‖ ≤ 1e-4 ‖reference‖ + 1e-7 (the norm of all of reference)` for every tensor.
pub fn check_match(got: &Tensors, reference: &Tensors) -> Result<()> {
    let names = reference.keys().chain(got.keys());
    check_in_order(got, reference, names.map(String::as_str))
}

/// The error is about the first of `names` that differs.
pub(super) fn check_in_order<'a>(
    got: &Tensors,
    reference: &Tensors,
    names: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let global_norm = norm(reference.values().flatten().copied());
    for name in names {
        let (got, reference) = match (got.get(name), reference.get(name)) {
            (Some(got), Some(reference)) if got.len() == reference.len() => (got, reference),
            _ => {
                return Err(Error::Mismatch(format!(
                    "`{name}` is missing on one side, or of another size"
                )));
            }
        };
        let distance = norm(got.iter().zip(reference).map(|(a, b)| a - b));
        let size = norm(reference.iter().copied());
        if distance.is_nan()
            || distance > RELATIVE_TOLERANCE * size + GLOBAL_TOLERANCE * global_norm
        {
            return Err(Error::Mismatch(format!(
                "`{name}` is {distance:.3e} away from the reference, whose norm is {size:.3e}"
            )));
        }
    }
    Ok(())
}

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    let squares: f64 = values.map(|value| f64::from(value).powi(2)).sum();
    squares.sqrt()
}
