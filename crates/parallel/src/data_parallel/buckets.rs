//! Sums gradients over every rank that contributed to them, while the backward pass goes on.
//!
//! A gradient goes through up to four sums, always in this order:
//!
//! 1. an all-reduce among the tensor-parallel ranks that have copies of the parameter;
//! 2. a reduce-scatter among the data-parallel ranks that shard it, after which a rank has only its
//!    own window;
//! 3. an all-reduce among the replicas of that window, which is all that plain data parallelism does;
//! 4. an all-reduce among the stages that share it, if it is tied.
//!
//! Sums 2 and 3 take gradients in buckets. One bucket travels through each while the next fills, and
//! waiting for it also keeps a fast rank from piling up gradients.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use ashloom_core::host;
use burn::Tensor;

use crate::comm::{Collective, Group, Started};
use crate::error::Result;
use crate::layout::Holders;
use crate::mesh::{HolderGroups, Mesh};
use crate::plan::Plan;
use crate::state::GradientStore;

/// A bucket is sent once it exceeds this many values, or a quarter of the rank's trainable values
/// if that is fewer.
pub(crate) const BUCKET_VALUES: usize = 4 << 20;

/// Gradients that travel in one collective.
#[derive(Default)]
struct Bucket {
    params: Vec<usize>,
    gradients: Vec<Tensor<1>>,
    values: usize,
}

/// A bucket on its way.
struct InFlight {
    params: Vec<usize>,
    started: Started,
}

pub(crate) struct BucketReducer {
    plan: Arc<Plan>,
    mesh: Arc<Mesh>,
    lanes: Vec<Lane>,
}

impl BucketReducer {
    pub(super) fn new(
        plan: Arc<Plan>,
        mesh: Arc<Mesh>,
        gradients: Arc<GradientStore>,
        micro_batches: usize,
    ) -> Self {
        let lane = |&holders| {
            Lane::new(
                plan.clone(),
                mesh.clone(),
                holders,
                gradients.clone(),
                micro_batches,
            )
        };
        let lanes = mesh.holders.keys().map(lane).collect();
        Self { plan, mesh, lanes }
    }

    pub(super) fn part_done(&mut self, part: usize) -> Result<()> {
        for lane in &mut self.lanes {
            lane.part_done(part)?;
        }
        Ok(())
    }

    pub(super) fn finish(&mut self) -> Result<BTreeMap<usize, Tensor<1>>> {
        let mut reduced = BTreeMap::new();
        for lane in &mut self.lanes {
            reduced.extend(lane.finish()?);
        }
        self.all_reduce_over_tied_stages(&mut reduced)?;
        Ok(reduced)
    }

    /// Goes one parameter at a time, so that at most one gradient exists twice.
    fn all_reduce_over_tied_stages(&self, reduced: &mut BTreeMap<usize, Tensor<1>>) -> Result<()> {
        for (stages, group) in &self.mesh.tied {
            for (&param, placement) in &self.plan.placements {
                if placement.stages == *stages
                    && let Some(gradient) = reduced.remove(&param)
                {
                    reduced.insert(param, group.all_reduce(gradient)?);
                }
            }
        }
        Ok(())
    }
}

/// Sums 1 to 3 for the parameters that have the same holders.
struct Lane {
    plan: Arc<Plan>,
    mesh: Arc<Mesh>,
    holders: Holders,
    gradients: Arc<GradientStore>,
    /// For each trainable parameter here, how many backward passes are still to add to it.
    passes_left: BTreeMap<usize, usize>,
    /// The same, but counting a pass only once its reduce-scatter has come back.
    scatters_left: BTreeMap<usize, usize>,
    bucket: Bucket,
    bucket_limit: usize,
    reduce_scatter: Option<InFlight>,
    all_reduce: Option<InFlight>,
    /// This rank's window of each gradient, summed so far.
    reduced: BTreeMap<usize, Tensor<1>>,
}

impl Lane {
    fn new(
        plan: Arc<Plan>,
        mesh: Arc<Mesh>,
        holders: Holders,
        gradients: Arc<GradientStore>,
        micro_batches: usize,
    ) -> Self {
        let mut passes_left = BTreeMap::new();
        for part in plan.stages.parts_on(plan.at.stage) {
            for &param in plan.params_of(part) {
                if plan.trains(param) && plan.placements[&param].holders == holders {
                    *passes_left.entry(param).or_default() += micro_batches;
                }
            }
        }

        let held_len = |param| plan.placements[param].held.len();
        let trained_values: usize = passes_left.keys().map(held_len).sum();
        let mut bucket_limit = BUCKET_VALUES.min(trained_values / 4);
        let mut scatters_left = passes_left.keys().map(|&param| (param, 1)).collect();
        if plan.shards_gradients(holders) {
            // ZeRO 2 and 3 send each part's gradients at once, after every micro-batch.
            bucket_limit = 0;
            scatters_left = passes_left.clone();
        }

        Self {
            plan,
            mesh,
            holders,
            gradients,
            passes_left,
            scatters_left,
            bucket: Bucket::default(),
            bucket_limit,
            reduce_scatter: None,
            all_reduce: None,
            reduced: BTreeMap::new(),
        }
    }

    fn part_done(&mut self, part: usize) -> Result<()> {
        let plan = self.plan.clone();
        for &param in plan.params_of(part) {
            let Some(passes_left) = self.passes_left.get_mut(&param) else {
                continue; // The parameter is frozen, or in another lane.
            };
            *passes_left -= 1;
            if *passes_left == 0 || self.plan.shards_gradients(self.holders) {
                let gradient = self.all_reduce_over_copies(param)?;
                self.bucket.push(param, gradient);
            }
        }
        if self.bucket.values > self.bucket_limit {
            self.send_bucket()?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<BTreeMap<usize, Tensor<1>>> {
        self.send_bucket()?;
        self.finish_reduce_scatter()?;
        self.finish_all_reduce()?;
        Ok(mem::take(&mut self.reduced))
    }

    /// Takes the gradient of `param` out of the store, with every tensor-parallel copy's contribution.
    fn all_reduce_over_copies(&self, param: usize) -> Result<Tensor<1>> {
        let placement = &self.plan.placements[&param];
        let copies = &self.mesh.copies[&placement.copy.size];
        let sums = self.gradients.take_accumulator(param);
        Ok(match (sums.complete, sums.partial) {
            (Some(complete), Some(partial)) => complete + copies.all_reduce(partial)?,
            (Some(complete), None) => complete,
            (None, Some(partial)) => copies.all_reduce(partial)?,
            // The model did not use the parameter, but other data-parallel ranks may have.
            (None, None) => host::zeros(placement.held.len(), copies.device()),
        })
    }

    fn groups(&self) -> &HolderGroups {
        &self.mesh.holders[&self.holders]
    }

    fn send_bucket(&mut self) -> Result<()> {
        let bucket = mem::take(&mut self.bucket);
        if self.groups().shards.size() == 1 {
            self.start_all_reduce(bucket)
        } else {
            self.start_reduce_scatter(bucket)
        }
    }

    /// Starts to reduce-scatter the gradients among the ranks that shard them.
    fn start_reduce_scatter(&mut self, bucket: Bucket) -> Result<()> {
        self.finish_reduce_scatter()?;
        self.reduce_scatter = Some(bucket.start(&self.groups().shards, Collective::ReduceScatter)?);
        Ok(())
    }

    /// Adds the windows that come back to those of earlier micro-batches, and sends on to the
    /// replicas each window that is then complete.
    fn finish_reduce_scatter(&mut self) -> Result<()> {
        let Some(in_flight) = self.reduce_scatter.take() else {
            return Ok(());
        };
        let mut complete = Bucket::default();
        for (param, window) in in_flight.finish()? {
            let sum = match self.reduced.remove(&param) {
                Some(earlier) => earlier + window,
                None => window,
            };
            let scatters_left = self.scatters_left.entry(param).or_default();
            *scatters_left -= 1;
            if *scatters_left == 0 {
                complete.push(param, sum);
            } else {
                self.reduced.insert(param, sum);
            }
        }
        self.start_all_reduce(complete)
    }

    /// Starts to all-reduce complete windows among their replicas.
    fn start_all_reduce(&mut self, bucket: Bucket) -> Result<()> {
        if !bucket.params.is_empty() {
            self.finish_all_reduce()?;
            self.all_reduce = Some(bucket.start(&self.groups().replicas, Collective::AllReduce)?);
        }
        Ok(())
    }

    fn finish_all_reduce(&mut self) -> Result<()> {
        if let Some(in_flight) = self.all_reduce.take() {
            self.reduced.extend(in_flight.finish()?);
        }
        Ok(())
    }
}

impl Bucket {
    fn push(&mut self, param: usize, gradient: Tensor<1>) {
        self.values += gradient.dims()[0];
        self.params.push(param);
        self.gradients.push(gradient);
    }

    fn start(self, group: &Group, collective: Collective) -> Result<InFlight> {
        let started = group.start(collective, self.gradients)?;
        Ok(InFlight {
            params: self.params,
            started,
        })
    }
}

impl InFlight {
    /// Waits for the collective, and gives each parameter with its result.
    fn finish(self) -> Result<impl Iterator<Item = (usize, Tensor<1>)>> {
        let results = self.started.finish()?;
        Ok(self.params.into_iter().zip(results))
    }
}
