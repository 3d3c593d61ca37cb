//! What a model's layers see of a rank: its usable weights, its gradient accumulators and its tensor group.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ashloom_core::engine::{Extent, GradientJob, Peers, Runtime, Share};
use ashloom_core::{Axis, Param};
use burn::Tensor;
use burn::tensor::Device;

use crate::comm::{Collective, Group};
use crate::{Error, Layout, tensor};

/// A parameter's gradient so far, in two sums: the second still needs those of the ranks that hold copies.
#[derive(Clone, Default)]
pub(crate) struct Accumulator {
    pub complete: Option<Tensor<1>>,
    pub partial: Option<Tensor<1>>,
}

/// A contribution to a weight gradient that has not been computed yet.
pub(crate) struct Deferred {
    param: usize,
    extent: Extent,
    job: GradientJob,
}

/// Vectors are indexed by parameter.
pub(crate) struct RankRuntime {
    layout: Layout,
    group: Group,
    device: Device,
    trainable: Vec<bool>,
    values: Mutex<Vec<Option<Tensor<1>>>>,
    accumulators: Mutex<Vec<Accumulator>>,
    /// `Some` while weight gradients are being put off.
    deferred: Mutex<Option<Vec<Deferred>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RankRuntime {
    pub(crate) fn new(layout: Layout, group: Group, device: Device, trainable: Vec<bool>) -> Self {
        let values = Mutex::new(vec![None; trainable.len()]);
        let accumulators = Mutex::new(vec![Accumulator::default(); trainable.len()]);
        Self { layout, group, device, trainable, values, accumulators, deferred: Mutex::default() }
    }

    /// One for the same rank, with no values or gradients.
    pub(crate) fn like(other: &Self) -> Self {
        Self::new(other.layout.clone(), other.group.clone(), other.device.clone(), other.trainable.clone())
    }

    pub(crate) fn trains(&self, param: usize) -> bool {
        self.trainable[param]
    }

    pub(crate) fn has_value(&self, param: usize) -> bool {
        lock(&self.values)[param].is_some()
    }

    pub(crate) fn set_value(&self, param: usize, value: Option<Tensor<1>>) {
        lock(&self.values)[param] = value;
    }

    pub(crate) fn take_accumulator(&self, param: usize) -> Accumulator {
        std::mem::take(&mut lock(&self.accumulators)[param])
    }

    /// Runs `backward`, and returns the weight gradients that it asked for instead of computing them.
    pub(crate) fn deferring<R>(&self, backward: impl FnOnce() -> R) -> (R, Vec<Deferred>) {
        *lock(&self.deferred) = Some(Vec::new());
        let result = backward();
        (result, lock(&self.deferred).take().unwrap_or_default())
    }

    pub(crate) fn accumulate(&self, Deferred { param, extent, job }: Deferred) {
        let accumulator = &mut lock(&self.accumulators)[param];
        let sum = if extent == Extent::Partial { &mut accumulator.partial } else { &mut accumulator.complete };
        *sum = Some(job(sum.take()));
    }
}

impl Runtime for RankRuntime {
    fn device(&self) -> Device {
        self.device.clone()
    }

    fn peers(&self) -> Peers {
        Peers { index: self.group.rank(), count: self.group.size() }
    }

    fn share(&self, axis: Axis) -> Share {
        tensor::share(&self.layout, axis, self.group.rank())
    }

    fn sum(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        Ok(self.group.run(Collective::AllReduce, x)?)
    }

    fn sum_and_scatter(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        Ok(self.group.run(Collective::ReduceScatter, x)?)
    }

    fn gather(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        Ok(self.group.run(Collective::AllGather(vec![x.dims()[0] * self.group.size()]), x)?)
    }

    fn value(&self, param: &Param) -> ashloom_core::Result<Tensor<1>> {
        let value = lock(&self.values).get(param.index()).cloned().flatten();
        Ok(value.ok_or_else(|| Error::Misuse(format!("`{}` is not in memory on this rank", param.path())))?)
    }

    fn is_trainable(&self, param: &Param) -> bool {
        self.trainable.get(param.index()) == Some(&true)
    }

    fn add_gradient(&self, param: &Param, extent: Extent, job: GradientJob) {
        // With no copies there is nothing to add, and one sum saves a buffer.
        let has_copies =
            tensor::cut_of(&self.layout, param).map_or(self.peers(), |(_, axis)| self.share(axis).copy).count > 1;
        let job = Deferred { param: param.index(), extent: if has_copies { extent } else { Extent::Complete }, job };
        match &mut *lock(&self.deferred) {
            Some(deferred) => deferred.push(job),
            None => self.accumulate(job),
        }
    }
}
