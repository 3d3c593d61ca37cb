//! The one trait through which layers reach parameters and other ranks.
//!
//! Layers know the tensor-parallel group, whose ranks run the same tokens through the same part, and
//! the two [`TokenGroup`]s. Data and pipeline parallelism stay hidden behind [`Runtime::value`] and
//! [`Runtime::add_gradient`].

use std::ops::Range;

use burn::Tensor;
use burn::tensor::Device;

use crate::{Axis, Param, Result};

/// This rank's place in a group of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupRank {
    /// This rank's number within the group.
    pub rank: usize,
    /// The number of ranks in the group.
    pub size: usize,
}

impl GroupRank {
    /// This rank's equal shard of `0..len`.
    pub(crate) fn range_of(self, len: usize) -> Range<usize> {
        let shard_len = len / self.size;
        shard_len * self.rank..shard_len * (self.rank + 1)
    }

    /// Each rank's share of `0..len`. The first `len % size` shares are one longer than the others.
    pub(crate) fn shares(self, len: usize) -> Vec<Range<usize>> {
        let start = |rank: usize| rank * (len / self.size) + rank.min(len % self.size);
        (0..self.size)
            .map(|rank| start(rank)..start(rank + 1))
            .collect()
    }
}

/// A group of ranks that hold different tokens, and exchange them within a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenGroup {
    /// Context parallelism: the ranks that divide the positions of the same sequences.
    Context,
    /// Expert parallelism: the ranks that divide one copy of the experts.
    Experts,
}

/// This rank's shard of an axis. Every rank holds all of an axis that is not cut.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// The entries that this rank holds.
    pub entries: Range<usize>,
    /// This rank's place among the ranks that hold these same entries.
    pub copy: GroupRank,
}

impl Share {
    /// The shard's indices in a tensor's dimension along `axis`.
    pub fn values(&self, axis: Axis) -> Range<usize> {
        self.entries.start * axis.width()..self.entries.end * axis.width()
    }

    /// Whether some entries of `axis` are only on other ranks.
    pub fn is_cut(&self, axis: Axis) -> bool {
        self.entries.len() < axis.size()
    }

    /// Zeroes all copies but the first, so that an all-reduce counts each entry once.
    pub fn once<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        // The first copy multiplies too: all ranks must record the same graph, or their backward passes differ in order.
        if self.copy.size == 1 {
            x
        } else {
            x * f32::from(self.copy.rank == 0)
        }
    }
}

/// How a contribution to a gradient relates to the contributions of the other tensor-parallel ranks that hold the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GradientPlacement {
    /// Every rank computes the same, complete contribution.
    Replicated,
    /// The ranks' contributions must be added up.
    Partial,
}

/// Adds a contribution to a parameter's flat `f32` gradient, which is `None` before the first contribution.
pub type GradientJob = Box<dyn FnOnce(Option<Tensor<1>>) -> Result<Tensor<1>> + Send>;

/// One rank's parameters and tensor-parallel group. All tensors are flat and untracked.
pub trait Runtime: Send + Sync {
    /// Where tensors live.
    fn device(&self) -> Device;
    /// This rank's place in its tensor-parallel group.
    fn tp_group(&self) -> GroupRank;
    /// This rank's shard of `axis`.
    fn share(&self, axis: Axis) -> Share;

    /// The sum of all ranks' tensors.
    fn all_reduce(&self, x: Tensor<1>) -> Result<Tensor<1>>;
    /// This rank's equal shard of the sum of all ranks' tensors.
    fn reduce_scatter(&self, x: Tensor<1>) -> Result<Tensor<1>>;
    /// All ranks' equally long tensors, joined in order.
    fn all_gather(&self, x: Tensor<1>) -> Result<Tensor<1>>;

    /// This rank's place in `group`. By default it is alone.
    fn rank_in(&self, _group: TokenGroup) -> GroupRank {
        GroupRank { rank: 0, size: 1 }
    }
    /// Sends the `f32` values `pieces[peer]` to each rank of `group`, and returns the
    /// `receive_lens[peer]` values from each. Any piece may be empty.
    fn all_to_all(
        &self,
        _group: TokenGroup,
        pieces: Vec<Tensor<1>>,
        _receive_lens: &[usize],
    ) -> Result<Vec<Tensor<1>>> {
        Ok(pieces)
    }
    /// The `counts` of every rank of `group`, in rank order. They travel between hosts.
    fn all_gather_counts(&self, _group: TokenGroup, counts: Vec<usize>) -> Result<Vec<Vec<usize>>> {
        Ok(vec![counts])
    }

    /// The values of `param` that this rank computes with. Ask again in the backward pass instead of saving the values.
    ///
    /// The values are in the kernels' compute type if [`Param::is_multiplied`], and otherwise `f32`.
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
