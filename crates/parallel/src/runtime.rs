//! What a model's layers see of a rank: its gathered weights, its gradient accumulators and its tensor-parallel group.

use std::sync::Arc;

use ashloom_core::engine::{GradientJob, GradientPlacement, GroupRank, Runtime, Share};
use ashloom_core::{Axis, Param};
use burn::Tensor;
use burn::tensor::Device;

use crate::comm::{Collective, Group};
use crate::plan::Plan;
use crate::state::{GradientStore, WeightStore};
use crate::{Error, tensor};

#[derive(Clone)]
pub(crate) struct RankRuntime {
    pub plan: Arc<Plan>,
    pub tensor_group: Group,
    pub weights: Arc<WeightStore>,
    pub gradients: Arc<GradientStore>,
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
        tensor::share(&self.plan.layout, axis, self.tensor_group.rank())
    }

    fn all_reduce(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        Ok(self.tensor_group.run(Collective::AllReduce, x)?)
    }

    fn reduce_scatter(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        Ok(self.tensor_group.run(Collective::ReduceScatter, x)?)
    }

    fn all_gather(&self, x: Tensor<1>) -> ashloom_core::Result<Tensor<1>> {
        Ok(self.tensor_group.run(
            Collective::AllGather(vec![x.dims()[0] * self.tensor_group.size()]),
            x,
        )?)
    }

    fn value(&self, param: &Param) -> ashloom_core::Result<Tensor<1>> {
        let value = self.weights.gathered(param.index());
        Ok(value.ok_or_else(|| {
            Error::Misuse(format!("`{}` is not in memory on this rank", param.path()))
        })?)
    }

    fn is_trainable(&self, param: &Param) -> bool {
        self.plan.trains(param.index())
    }

    fn add_gradient(
        &self,
        param: &Param,
        placement: GradientPlacement,
        job: GradientJob,
    ) -> ashloom_core::Result<()> {
        // With no copies there is nothing to all-reduce, and one sum saves a buffer.
        let has_copies = self.plan.placements[&param.index()].copy.size > 1;
        Ok(self.gradients.add(
            param.index(),
            if has_copies {
                placement
            } else {
                GradientPlacement::Replicated
            },
            job,
        )?)
    }
}
