//! Sums an exact run's gradients over ranks, as integers.
//!
//! The sums are the four of `buckets.rs`. A transport can add only floats, so the integers' words travel by all-to-all,
//! and the rank that gets them adds them. They become floats after the last sum.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::host;
use ashloom_core::kernels::Kernels;
use burn::Tensor;

use crate::comm::Group;
use crate::error::Result;
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::state::{FixedPoint, GradientStore};

/// The words of one integer.
const WORDS: usize = 2;

pub(crate) struct ExactReducer {
    plan: Arc<Plan>,
    mesh: Arc<Mesh>,
    gradients: Arc<GradientStore>,
    kernels: Arc<dyn Kernels>,
    /// Under ZeRO 2 and 3, this rank's window of each gradient, summed so far.
    windows: BTreeMap<usize, Tensor<1>>,
}

impl ExactReducer {
    pub(super) fn new(
        plan: Arc<Plan>,
        mesh: Arc<Mesh>,
        gradients: Arc<GradientStore>,
        kernels: Arc<dyn Kernels>,
    ) -> Self {
        Self {
            plan,
            mesh,
            gradients,
            kernels,
            windows: BTreeMap::new(),
        }
    }

    pub(super) fn part_done(&mut self, part: usize) -> Result<()> {
        self.gradients.end_part();
        for &param in self.plan.params_of(part) {
            if self.plan.trains(param)
                && self
                    .plan
                    .shards_gradients(self.plan.placements[&param].holders)
            {
                let mut window = self.take_window(param)?;
                if let Some(earlier) = self.windows.remove(&param) {
                    window = self.add(earlier, window)?;
                }
                self.windows.insert(param, window);
            }
        }
        Ok(())
    }

    pub(super) fn finish(&mut self) -> Result<BTreeMap<usize, Tensor<1>>> {
        let mut params: Vec<usize> = self.plan.placements.keys().copied().collect();
        params.retain(|&param| self.plan.trains(param));
        // A tied parameter waits for another stage, so those come last, and in the same order on all stages.
        params.sort_by_key(|param| self.plan.placements[param].stages.len() > 1);

        let mut reduced = BTreeMap::new();
        for param in params {
            let placement = &self.plan.placements[&param];
            let mut words = match self.windows.remove(&param) {
                Some(window) => window,
                None => self.take_window(param)?,
            };
            if let Some(stages) = self.mesh.tied.get(&placement.stages) {
                words = self.all_reduce(stages, words)?;
            }

            // Each replica finishes a share, so that the all-gather carries floats, at half the size.
            let replicas = &self.mesh.holders[&placement.holders].replicas;
            let mut share = self.reduce_scatter(replicas, words)?;
            if share.dims() != [0] {
                share = self
                    .kernels
                    .dequantize(share, FixedPoint::scale_of(self.plan.param(param)))?;
            }
            reduced.insert(param, replicas.all_gather(share, placement.stored.len())?);
        }
        Ok(reduced)
    }

    /// Takes the gradient of `param` out of the store, and returns this rank's window of its sum over the shards.
    fn take_window(&self, param: usize) -> Result<Tensor<1>> {
        let placement = &self.plan.placements[&param];
        let copies = &self.mesh.copies[&placement.copy.size];
        let sums = self.gradients.take_accumulator(param);
        let words = match (sums.complete, sums.partial) {
            (Some(complete), Some(partial)) => {
                self.add(complete, self.all_reduce(copies, partial)?)?
            }
            (Some(complete), None) => complete,
            (None, Some(partial)) => self.all_reduce(copies, partial)?,
            // The model did not use the parameter, but other data-parallel ranks may have.
            (None, None) => host::zeros(WORDS * placement.held.len(), copies.device()),
        };
        self.reduce_scatter(&self.mesh.holders[&placement.holders].shards, words)
    }

    fn add(&self, words: Tensor<1>, addend: Tensor<1>) -> Result<Tensor<1>> {
        if words.dims() == [0] {
            return Ok(words);
        }
        Ok(self.kernels.add_integers(words, addend)?)
    }

    fn reduce_scatter(&self, group: &Group, words: Tensor<1>) -> Result<Tensor<1>> {
        group.reduce_scatter_by(words, WORDS, |sum, addend| self.add(sum, addend))
    }

    fn all_reduce(&self, group: &Group, words: Tensor<1>) -> Result<Tensor<1>> {
        if group.size() == 1 || words.dims() == [0] {
            return Ok(words);
        }
        let integers = words.dims()[0] / WORDS;
        let share = self.reduce_scatter(group, words)?;

        // An all-gather would cut between the two words of an integer.
        let len_on = |rank| WORDS * ashloom_store::balanced(integers, group.size(), rank).len();
        let lens: Vec<usize> = (0..group.size()).map(len_on).collect();
        let mut shares = group.all_to_all(vec![share; group.size()], &lens)?;
        shares.retain(|share| share.dims() != [0]);
        Ok(host::join(shares, 0))
    }
}
