//! One rank's share of the squared gradient norm.

use std::collections::BTreeMap;

use ashloom_core::kernels::{Kernels, SumsOfSquares};
use burn::Tensor;

use crate::error::Result;
use crate::plan::Plan;

/// The sum of the squares of each reduced gradient, which may still be on the device.
pub(crate) struct Squares {
    /// For each gradient, whether this rank's window is the one that counts.
    is_primary: Vec<bool>,
    sums: SumsOfSquares,
}

impl Squares {
    pub(crate) fn of(
        plan: &Plan,
        kernels: &dyn Kernels,
        gradients: &BTreeMap<usize, Tensor<1>>,
    ) -> Result<Self> {
        let mut is_primary = Vec::new();
        let mut windows = Vec::new();
        for (param, window) in gradients {
            // What a balancing bias has in place of a gradient is a count of tokens.
            let is_gradient = plan.param(*param).balancing_rate().is_none();
            if is_gradient && window.dims() != [0] {
                is_primary.push(plan.placements[param].is_primary);
                windows.push(window.clone());
            }
        }
        Ok(Self {
            is_primary,
            sums: kernels.sums_of_squares(windows)?,
        })
    }

    /// The squares of no gradients, for an evaluation.
    pub(crate) fn none() -> Self {
        Self {
            is_primary: Vec::new(),
            sums: SumsOfSquares::Known(Vec::new()),
        }
    }

    /// The tensor that must be read from the device first, if there is one.
    pub(super) fn unread(&self) -> Option<Tensor<1>> {
        self.sums.unread()
    }

    /// What this rank adds to the squared norm, given the values of [`Squares::unread`].
    pub(super) fn total(self, read: &[f32]) -> f64 {
        let mut total = 0.0;
        for (is_primary, sum) in self.is_primary.into_iter().zip(self.sums.finish(read)) {
            // A copy adds nothing, but one that alone is not finite must still stop the update.
            if !sum.is_finite() {
                return f64::NAN;
            }
            if is_primary {
                total += sum;
            }
        }
        total
    }
}
