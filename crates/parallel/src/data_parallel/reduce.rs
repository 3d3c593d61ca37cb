//! The two ways to sum gradients over ranks, behind one type.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::kernels::Kernels;
use burn::Tensor;

use super::buckets::BucketReducer;
use super::exact::ExactReducer;
use crate::error::Result;
use crate::mesh::Mesh;
use crate::runtime::RankRuntime;

pub(crate) enum Reducer {
    Buckets(BucketReducer),
    Exact(ExactReducer),
}

impl Reducer {
    pub(crate) fn new(
        runtime: &RankRuntime,
        kernels: &Arc<dyn Kernels>,
        mesh: &Arc<Mesh>,
        micro_batches: usize,
    ) -> Self {
        let plan = runtime.plan.clone();
        let gradients = runtime.gradients.clone();
        match plan.is_exact {
            true => Self::Exact(ExactReducer::new(
                plan,
                mesh.clone(),
                gradients,
                kernels.clone(),
            )),
            false => Self::Buckets(BucketReducer::new(
                plan,
                mesh.clone(),
                gradients,
                micro_batches,
            )),
        }
    }

    /// Notes that `part` has added one micro-batch's weight gradients, and sends those that are due.
    pub(crate) fn part_done(&mut self, part: usize) -> Result<()> {
        match self {
            Self::Buckets(reducer) => reducer.part_done(part),
            Self::Exact(reducer) => reducer.part_done(part),
        }
    }

    /// Waits for all sums, and returns this rank's window of each gradient in `f32`, by parameter.
    pub(crate) fn finish(&mut self) -> Result<BTreeMap<usize, Tensor<1>>> {
        match self {
            Self::Buckets(reducer) => reducer.finish(),
            Self::Exact(reducer) => reducer.finish(),
        }
    }
}
