//! One rank's share of the squared gradient norm.

use std::collections::BTreeMap;

use ashloom_core::kernels::{Kernels, SumsOfSquares};
use burn::Tensor;

use super::sum::Sum;
use crate::error::Result;
use crate::plan::Plan;

/// The sum of the squares of the reduced gradients, which may still be on the device.
pub(crate) enum Squares {
    Float {
        /// For each gradient, whether this rank's window is the one that counts.
        is_primary: Vec<bool>,
        sums: Box<SumsOfSquares>,
    },
    Exact {
        total: Option<i128>,
        /// One value, which is not zero if a gradient was out of range.
        overflow: Box<Tensor<1>>,
    },
    /// There are no gradients, as in an evaluation.
    None,
}

/// The windows that are gradients, each with whether it is the one that counts.
fn windows<'a>(
    plan: &'a Plan,
    gradients: &'a BTreeMap<usize, Tensor<1>>,
) -> impl Iterator<Item = (bool, Tensor<1>)> {
    // What a balancing bias has in place of a gradient is a count of tokens.
    let is_gradient = |&(&param, window): &(&usize, &Tensor<1>)| {
        plan.param(param).balancing_rate().is_none() && window.dims() != [0]
    };
    gradients
        .iter()
        .filter(is_gradient)
        .map(|(param, window)| (plan.placements[param].is_primary, window.clone()))
}

impl Squares {
    pub(crate) fn of(
        plan: &Plan,
        kernels: &dyn Kernels,
        gradients: &BTreeMap<usize, Tensor<1>>,
    ) -> Result<Self> {
        let (is_primary, windows) = windows(plan, gradients).unzip();
        Ok(Self::Float {
            is_primary,
            sums: Box::new(kernels.sums_of_squares(windows)?),
        })
    }

    pub(crate) fn exact(
        plan: &Plan,
        kernels: &dyn Kernels,
        gradients: &BTreeMap<usize, Tensor<1>>,
        overflow: Tensor<1>,
    ) -> Result<Self> {
        let primary = windows(plan, gradients)
            .filter_map(|(is_primary, window)| is_primary.then_some(window));
        Ok(Self::Exact {
            total: kernels.integer_sum_of_squares(primary.collect())?,
            overflow: Box::new(overflow),
        })
    }

    /// The tensor that must be read from the device first, if there is one.
    pub(super) fn unread(&self) -> Option<Tensor<1>> {
        match self {
            Self::Float { sums, .. } => sums.unread(),
            Self::Exact { overflow, .. } => Some((**overflow).clone()),
            Self::None => None,
        }
    }

    /// What this rank adds to the squared norm, given the values of [`Squares::unread`].
    pub(super) fn total(self, read: &[f32]) -> Option<Sum> {
        match self {
            Self::Float { is_primary, sums } => {
                Some(Sum::Float(total_of_primary(is_primary, sums.finish(read))))
            }
            Self::Exact { total, .. } => Some(Sum::Exact(total.filter(|_| read == [0.0]))),
            Self::None => None,
        }
    }
}

fn total_of_primary(is_primary: Vec<bool>, sums: Vec<f64>) -> f64 {
    let mut total = 0.0;
    for (is_primary, sum) in is_primary.into_iter().zip(sums) {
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
