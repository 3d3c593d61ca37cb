//! What a model's layers see of a rank: its gathered weights, its gradient accumulators and the
//! groups that communicate within a layer.

use std::sync::Arc;

use ashloom_core::engine::{GradientJob, GradientPlacement, GroupRank, Runtime, Share, TokenGroup};
use ashloom_core::{Axis, Param, host};
use burn::Tensor;
use burn::tensor::Device;

use crate::comm::Group;
use crate::error::Error;
use crate::plan::{Plan, tensor_parallel};
use crate::state::{Contribution, GradientStore, WeightStore};

#[derive(Clone)]
pub(crate) struct RankRuntime {
    pub plan: Arc<Plan>,
    pub tensor_group: Group,
    pub context_group: Group,
    pub expert_group: Group,
    pub weights: Arc<WeightStore>,
    pub gradients: Arc<GradientStore>,
}

impl RankRuntime {
    /// A transport may add the tensor group's values in any order, which matters from three ranks on.
    fn must_order_sums(&self) -> bool {
        self.plan.is_exact && self.tensor_group.size() > 2
    }

    fn group(&self, group: TokenGroup) -> &Group {
        match group {
            TokenGroup::Context => &self.context_group,
            TokenGroup::Experts => &self.expert_group,
        }
    }
}

impl Runtime for RankRuntime {
    fn device(&self) -> Device {
        self.tensor_group.device().clone()
    }

    fn tp_group(&self) -> GroupRank {
        GroupRank {
            rank: self.tensor_group.rank(),
            size: self.tensor_group.size(),
        }
    }

    fn share(&self, axis: Axis) -> Share {
        tensor_parallel::share(&self.plan.layout, axis, self.tensor_group.rank())
    }

    fn all_reduce(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        if !self.must_order_sums() {
            return Ok(self.tensor_group.all_reduce(x)?);
        }
        let len = x.dims()[0];
        Ok(self.tensor_group.all_gather(self.reduce_scatter(x)?, len)?)
    }

    fn reduce_scatter(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        if !self.must_order_sums() {
            return Ok(self.tensor_group.reduce_scatter(x)?);
        }
        let dtype = x.dtype();
        let sum = self
            .tensor_group
            .reduce_scatter_by(host::widen(x), 1, |sum, addend| Ok(sum + addend))?;
        Ok(host::cast(sum, dtype))
    }

    fn all_gather(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        let whole_len = x.dims()[0] * self.tensor_group.size();
        Ok(self.tensor_group.all_gather(x, whole_len)?)
    }

    fn rank_in(&self, group: TokenGroup) -> GroupRank {
        let group = self.group(group);
        GroupRank {
            rank: group.rank(),
            size: group.size(),
        }
    }

    fn all_to_all(
        &self,
        group: TokenGroup,
        pieces: Vec<Tensor<1>>,
        receive_lens: &[usize],
    ) -> ashloom_core::Result<Vec<Tensor<1>>> {
        Ok(self.group(group).all_to_all(pieces, receive_lens)?)
    }

    fn all_gather_counts(
        &self,
        group: TokenGroup,
        counts: Vec<usize>,
    ) -> ashloom_core::Result<Vec<Vec<usize>>> {
        // Naming the length makes ranks that differ in it fail here.
        let operation = format!("{} counts of tokens", counts.len());
        Ok(self.group(group).exchange(&operation, counts)?)
    }

    fn value(&self, param: &Param) -> ashloom_core::Result<Tensor<1>> {
        let Some(value) = self.weights.gathered(param.index()) else {
            let message = format!("`{}` is not in memory on this rank", param.path());
            return Err(Error::Misuse(message).into());
        };
        Ok(value)
    }

    fn is_trainable(&self, param: &Param) -> bool {
        self.plan.trains(param.index())
    }

    fn add_gradient(
        &self,
        param: &Param,
        mut placement: GradientPlacement,
        job: GradientJob,
    ) -> ashloom_core::Result<()> {
        let param = param.index();
        // With no copies there is nothing to all-reduce, and keeping one sum saves a buffer.
        if self.plan.placements[&param].copy.size == 1 {
            placement = GradientPlacement::Replicated;
        }
        Ok(self.gradients.add(Contribution {
            param,
            placement,
            job,
        })?)
    }
}
