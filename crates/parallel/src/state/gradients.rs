//! A rank's gradients, always in `f32`: the sums that the backward pass adds to, and the reduced ones that result.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ashloom_core::engine::{GradientJob, GradientPlacement};
use burn::Tensor;

use super::lock;
use crate::Result;

/// A parameter's gradient so far, in two sums.
#[derive(Default)]
pub(crate) struct Accumulator {
    /// What the tensor-parallel ranks with copies of the parameter all computed alike.
    pub complete: Option<Tensor<1>>,
    /// What must still be all-reduced among them.
    pub partial: Option<Tensor<1>>,
}

/// A contribution to a weight's gradient that has not been computed yet.
pub(crate) struct Deferred {
    param: usize,
    placement: GradientPlacement,
    job: GradientJob,
}

#[derive(Default)]
struct State {
    accumulators: BTreeMap<usize, Accumulator>,
    /// `Some` while contributions are being put off.
    deferred: Option<Vec<Deferred>>,
    /// This rank's window of each gradient, summed over all ranks.
    reduced: BTreeMap<usize, Tensor<1>>,
    /// The sum of the squares of each of those, if it has been read from the device already.
    squares: Option<BTreeMap<usize, f64>>,
}

#[derive(Default)]
pub(crate) struct GradientStore(Mutex<State>);

impl GradientStore {
    /// Forgets everything, also what a step that failed has left.
    pub(crate) fn clear(&self) {
        *lock(&self.0) = State::default();
    }

    /// Runs `job` on the gradient of `param`, now or, within [`GradientStore::deferring`], later.
    pub(crate) fn add(
        &self,
        param: usize,
        placement: GradientPlacement,
        job: GradientJob,
    ) -> Result<()> {
        let contribution = Deferred {
            param,
            placement,
            job,
        };
        if let Some(deferred) = &mut lock(&self.0).deferred {
            deferred.push(contribution);
            return Ok(());
        }
        self.accumulate(contribution)
    }

    /// Runs `backward`, and returns the contributions that it asked for instead of computing them.
    pub(crate) fn deferring<R>(&self, backward: impl FnOnce() -> R) -> (R, Vec<Deferred>) {
        lock(&self.0).deferred = Some(Vec::new());
        let result = backward();
        (result, lock(&self.0).deferred.take().unwrap_or_default())
    }

    pub(crate) fn accumulate(
        &self,
        Deferred {
            param,
            placement,
            job,
        }: Deferred,
    ) -> Result<()> {
        let mut state = lock(&self.0);
        let accumulator = state.accumulators.entry(param).or_default();
        let sum = if placement == GradientPlacement::Partial {
            &mut accumulator.partial
        } else {
            &mut accumulator.complete
        };
        *sum = Some(job(sum.take())?);
        Ok(())
    }

    pub(crate) fn take_accumulator(&self, param: usize) -> Accumulator {
        lock(&self.0)
            .accumulators
            .remove(&param)
            .unwrap_or_default()
    }

    pub(crate) fn set_reduced(
        &self,
        reduced: BTreeMap<usize, Tensor<1>>,
        squares: Option<BTreeMap<usize, f64>>,
    ) {
        *lock(&self.0) = State {
            reduced,
            squares,
            ..State::default()
        };
    }

    pub(crate) fn reduced(&self, param: usize) -> Option<Tensor<1>> {
        lock(&self.0).reduced.get(&param).cloned()
    }

    pub(crate) fn all_reduced(&self) -> BTreeMap<usize, Tensor<1>> {
        lock(&self.0).reduced.clone()
    }

    pub(crate) fn take_reduced(&self) -> BTreeMap<usize, Tensor<1>> {
        std::mem::take(&mut *lock(&self.0)).reduced
    }

    pub(crate) fn squares(&self) -> Option<BTreeMap<usize, f64>> {
        lock(&self.0).squares.clone()
    }
}
