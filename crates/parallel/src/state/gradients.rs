//! A rank's gradients.
//!
//! The backward pass adds to *accumulators*, which are as large as the weights that it computes with.
//! The reducer takes those out, and at the end of the step puts back the *reduced* gradients: this
//! rank's window of the sum over all ranks. The optimizer's update takes those in turn.
//!
//! All are `f32`, except that an exact run's accumulators hold the words of integers.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Mutex;

use ashloom_core::engine::{GradientJob, GradientPlacement};
use burn::Tensor;

use super::fixed_point::FixedPoint;
use crate::error::Result;
use crate::lock::lock;

/// A parameter's gradient so far, in two sums.
#[derive(Default)]
pub(crate) struct Accumulator {
    /// What the tensor-parallel ranks with copies of the parameter all computed alike.
    pub complete: Option<Tensor<1>>,
    /// What must still be all-reduced among them.
    pub partial: Option<Tensor<1>>,
}

/// A contribution to a weight's gradient that has not been computed yet.
pub(crate) struct Contribution {
    pub param: usize,
    pub placement: GradientPlacement,
    /// Computes the contribution, and adds it to the sum that it is given.
    pub job: GradientJob,
}

#[derive(Default)]
struct State {
    accumulators: BTreeMap<usize, Accumulator>,
    /// `Some` during the passes of an exact run.
    fixed_point: Option<FixedPoint>,
    /// `Some` while contributions are being put off.
    deferred: Option<Vec<Contribution>>,
    reduced: BTreeMap<usize, Tensor<1>>,
    /// The norm of the reduced gradients of all ranks together.
    norm: f64,
}

#[derive(Default)]
pub(crate) struct GradientStore(Mutex<State>);

impl GradientStore {
    /// Forgets everything, also what a step that failed has left.
    pub(crate) fn clear(&self) {
        *lock(&self.0) = State::default();
    }

    /// Makes this step's accumulators integers.
    pub(crate) fn sum_in(&self, fixed_point: FixedPoint) {
        lock(&self.0).fixed_point = Some(fixed_point);
    }

    /// Notes that a part has added all its contributions for one micro-batch.
    pub(crate) fn end_part(&self) {
        if let Some(fixed_point) = &mut lock(&self.0).fixed_point {
            fixed_point.end_part();
        }
    }

    /// If the accumulators are integers, one value that is 1 if a contribution was out of their range.
    pub(crate) fn overflow(&self) -> Option<Tensor<1>> {
        lock(&self.0).fixed_point.as_ref()?.overflow()
    }

    /// Computes `contribution` now, or keeps it if contributions are being deferred.
    pub(crate) fn add(&self, contribution: Contribution) -> Result<()> {
        if let Some(deferred) = &mut lock(&self.0).deferred {
            deferred.push(contribution);
            return Ok(());
        }
        self.accumulate(contribution)
    }

    /// From now on, keeps contributions without computing them. This is how a zero-bubble schedule
    /// splits the backward pass.
    pub(crate) fn start_deferring(&self) {
        lock(&self.0).deferred = Some(Vec::new());
    }

    /// Returns the contributions that were kept.
    pub(crate) fn stop_deferring(&self) -> Vec<Contribution> {
        lock(&self.0).deferred.take().unwrap_or_default()
    }

    /// Computes `contribution`, and adds it to its parameter's accumulator.
    pub(crate) fn accumulate(&self, contribution: Contribution) -> Result<()> {
        let Contribution {
            param,
            placement,
            job,
        } = contribution;
        let state = &mut *lock(&self.0);
        let accumulator = state.accumulators.entry(param).or_default();
        let sum = if placement == GradientPlacement::Partial {
            &mut accumulator.partial
        } else {
            &mut accumulator.complete
        };
        // The job gets the only handle to the sum, so it can add in place.
        *sum = match &mut state.fixed_point {
            Some(fixed_point) => fixed_point.add(param, sum.take(), job(None)?)?,
            None => Some(job(sum.take())?),
        };
        Ok(())
    }

    pub(crate) fn take_accumulator(&self, param: usize) -> Accumulator {
        lock(&self.0)
            .accumulators
            .remove(&param)
            .unwrap_or_default()
    }

    pub(crate) fn set_reduced(&self, reduced: BTreeMap<usize, Tensor<1>>, norm: f64) {
        *lock(&self.0) = State {
            reduced,
            norm,
            ..State::default()
        };
    }

    pub(crate) fn reduced(&self, param: usize) -> Option<Tensor<1>> {
        lock(&self.0).reduced.get(&param).cloned()
    }

    /// The global norm of the reduced gradients; zero if there are none.
    pub(crate) fn norm(&self) -> f64 {
        lock(&self.0).norm
    }

    /// Empties the store, and returns the reduced gradients by parameter.
    pub(crate) fn take_reduced(&self) -> BTreeMap<usize, Tensor<1>> {
        mem::take(&mut *lock(&self.0)).reduced
    }
}
