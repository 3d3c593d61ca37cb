//! Compares a fast GPU path with the portable definitions on the CPU, tensor by tensor.
//!
//! An engine does this for each path when it starts, since a driver or a compiler may get a kernel wrong without any
//! error. The tests do the same on many odd shapes.

mod cases;
mod trial;

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::Tensor;
use burn::tensor::{DType, Device};
pub(super) use trial::Sizes;
use trial::Trial;

use super::fast_path::FastPath;
use super::interface::{Kernels, PortableKernels};
use crate::{Result, host};

/// One result of a trial, on the host.
pub(super) struct Outcome {
    name: &'static str,
    dtype: DType,
    pub values: Vec<f32>,
}

/// All results of the kernels of `path`, or why there are none.
pub(super) fn outcomes(
    path: FastPath,
    kernels: &dyn Kernels,
    device: &Device,
    sizes: Sizes,
) -> Result<Vec<Outcome>, String> {
    let run = || -> Result<Vec<Outcome>> {
        let mut trial = Trial {
            kernels,
            device,
            sizes,
            results: Vec::new(),
        };
        trial.run(path)?;
        let read = |(name, tensor): (_, Tensor<1>)| {
            let dtype = tensor.dtype();
            // Casting on the host keeps any other kernel out of the test.
            Ok(Outcome {
                name,
                dtype,
                values: host::Values::of(host::try_fetch(tensor)?).to_vec(),
            })
        };
        trial.results.into_iter().map(read).collect()
    };
    match catch_unwind(AssertUnwindSafe(run)) {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err("it panicked".into()),
    }
}

fn l2_norm(values: impl Iterator<Item = f32>) -> f64 {
    values
        .map(|value| f64::from(value).powi(2))
        .sum::<f64>()
        .sqrt()
}

/// Checks that `kernels` on `device` give what the portable definitions give on the CPU, for the work of `path`.
pub(super) fn check(
    path: FastPath,
    kernels: &dyn Kernels,
    device: &Device,
    sizes: Sizes,
) -> Result<(), String> {
    let dtype = kernels.compute_dtype();
    // In a 16-bit type the two round at different places, a few times each. bf16 keeps 8 bits, and f16 keeps 11.
    let tolerance = match dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 2.5e-3,
        _ => 1e-5,
    };
    let all_got = outcomes(path, kernels, device, sizes)?;
    let all_expected = outcomes(path, &PortableKernels(dtype), &Device::flex(), sizes)?;
    if all_got.len() != all_expected.len() {
        return Err(format!(
            "it gave {} results in place of {}",
            all_got.len(),
            all_expected.len()
        ));
    }
    for (got, expected) in all_got.iter().zip(&all_expected) {
        let name = expected.name;
        if got.dtype != expected.dtype || got.values.len() != expected.values.len() {
            return Err(format!(
                "`{name}` has {} values of {:?}",
                got.values.len(),
                got.dtype
            ));
        }
        let distance = l2_norm(
            got.values
                .iter()
                .zip(&expected.values)
                .map(|(got, expected)| got - expected),
        );
        let size = l2_norm(expected.values.iter().copied());
        if distance.is_nan() || distance > tolerance * size {
            return Err(format!(
                "`{name}` is off by {:.1e} of its size",
                distance / size
            ));
        }
    }
    Ok(())
}
