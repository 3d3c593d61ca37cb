//! The one trait through which layers reach parameters and other ranks.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::Device;

use crate::{Axis, Param, Result};

/// This rank's place among the ranks that run the same tokens through the same part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupRank {
    /// Its number.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
}

impl GroupRank {
    /// This rank's equal part of `0..len`.
    pub(crate) fn range_of(self, len: usize) -> Range<usize> {
        len / self.size * self.rank..len / self.size * (self.rank + 1)
    }
}

/// What this rank holds of an axis. Every peer holds all of an axis that is not cut.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// The entries.
    pub entries: Range<usize>,
    /// Its place among the peers that hold these same entries.
    pub copy: GroupRank,
}

impl Share {
    /// The held values of a dimension along `axis`.
    pub fn values(&self, axis: Axis) -> Range<usize> {
        self.entries.start * axis.width()..self.entries.end * axis.width()
    }

    /// Whether some entries of `axis` are elsewhere.
    pub fn is_cut(&self, axis: Axis) -> bool {
        self.entries.len() < axis.size()
    }

    /// Zeroes all copies but the first, so that a sum over peers counts each entry once.
    pub fn once<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        // The first copy multiplies too: peers must record the same graph, or their backward passes differ in order.
        if self.copy.size == 1 {
            x
        } else {
            x * f32::from(self.copy.rank == 0)
        }
    }
}

/// How a contribution to a gradient relates to those of the peers that hold the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GradientPlacement {
    /// They all compute the same, complete one.
    Replicated,
    /// Theirs must be added to it.
    Partial,
}

/// Adds a contribution to a parameter's flat `f32` gradient, which is `None` before the first.
pub type GradientJob = Box<dyn FnOnce(Option<Tensor<1>>) -> Result<Tensor<1>> + Send>;

/// One rank's parameters and peers. All tensors are flat and untracked.
pub trait Runtime: Send + Sync {
    /// Where tensors live.
    fn device(&self) -> Device;
    /// This rank's place among its peers.
    fn tp_group(&self) -> GroupRank;
    /// What it holds of `axis`.
    fn share(&self, axis: Axis) -> Share;

    /// The sum of all peers' tensors.
    fn all_reduce(&self, x: Tensor<1>) -> Result<Tensor<1>>;
    /// This rank's equal part of that sum.
    fn reduce_scatter(&self, x: Tensor<1>) -> Result<Tensor<1>>;
    /// All peers' equally long tensors, joined in order.
    fn all_gather(&self, x: Tensor<1>) -> Result<Tensor<1>>;

    /// The values of `param` that this rank computes with. Ask again in the backward pass instead of keeping them.
    ///
    /// They are in the kernels' compute type if [`Param::is_multiplied`], and otherwise `f32`.
    fn value(&self, param: &Param) -> Result<Tensor<1>>;
    /// Whether `param` needs a gradient.
    fn is_trainable(&self, param: &Param) -> bool;
    /// Runs `job` on the gradient of `param`, now or later.
    fn add_gradient(
        &self,
        param: &Param,
        placement: GradientPlacement,
        job: GradientJob,
    ) -> Result<()>;
}
