//! Sums gradients over every rank that contributed to them, in buckets, while the backward pass goes on.

use std::collections::BTreeMap;

use ashloom_core::host;
use burn::Tensor;

use crate::Result;
use crate::comm::{Collective, Group, Started};
use crate::mesh::Mesh;
use crate::placement::Placement;
use crate::plan::Plan;
use crate::state::GradientStore;

/// A bucket is sent when it has this many values, or a quarter of the rank's.
pub(crate) const BUCKET_VALUES: usize = 4 << 20;

pub(crate) struct Reducer<'a> {
    plan: &'a Plan,
    mesh: &'a Mesh,
    gradients: &'a GradientStore,
    /// For each trainable parameter here, the backward passes that are still to add to it.
    passes_left: BTreeMap<usize, usize>,
    bucket: Vec<(usize, Tensor<1>)>,
    bucket_values: usize,
    in_flight: Option<(Vec<usize>, Started)>,
    /// Each gradient's window, summed so far.
    reduced: BTreeMap<usize, Tensor<1>>,
}

impl<'a> Reducer<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        mesh: &'a Mesh,
        gradients: &'a GradientStore,
        micro_batches: usize,
    ) -> Self {
        let mut passes_left = BTreeMap::new();
        for part in plan.stages.parts_on(plan.at.stage) {
            for &param in plan
                .params_of(part)
                .iter()
                .filter(|&&param| plan.trains(param))
            {
                *passes_left.entry(param).or_default() += micro_batches;
            }
        }
        let values: usize = passes_left
            .keys()
            .map(|param| plan.placements[param].held.len())
            .sum();
        // ZeRO 2 and 3 hold whole gradients for one part at a time.
        let bucket_values = if plan.shards_gradients() {
            0
        } else {
            BUCKET_VALUES.min(values / 4)
        };
        let reduced = BTreeMap::new();
        Self {
            plan,
            mesh,
            gradients,
            passes_left,
            bucket: Vec::new(),
            bucket_values,
            in_flight: None,
            reduced,
        }
    }

    /// Notes that `part` has added one micro-batch's weight gradients.
    pub(crate) fn part_done(&mut self, part: usize) -> Result<()> {
        for &param in self.plan.params_of(part) {
            let Some(left) = self.passes_left.get_mut(&param) else {
                continue;
            };
            *left -= 1;
            if *left == 0 || self.plan.shards_gradients() {
                self.bucket.push((param, self.summed_over_copies(param)?));
            }
        }
        if self
            .bucket
            .iter()
            .map(|(_, gradient)| gradient.dims()[0])
            .sum::<usize>()
            > self.bucket_values
        {
            self.send_bucket()?;
        }
        Ok(())
    }

    /// This rank's window of each complete gradient.
    pub(crate) fn finish(mut self) -> Result<BTreeMap<usize, Tensor<1>>> {
        self.send_bucket()?;
        self.receive_bucket()?;
        let mesh = self.mesh;
        if mesh.shards.size() > 1 {
            self.all_reduce_over(&mesh.replicas, |_| true)?;
        }
        for (stages, group) in &mesh.tied {
            self.all_reduce_over(group, |placement| placement.stages == *stages)?;
        }
        Ok(self.reduced)
    }

    fn summed_over_copies(&self, param: usize) -> Result<Tensor<1>> {
        let placement = &self.plan.placements[&param];
        let sums = self.gradients.take_accumulator(param);
        let copies = &self.mesh.copies[&placement.copy.size];
        let partial = sums
            .partial
            .map(|partial| copies.run(Collective::AllReduce, partial))
            .transpose()?;
        Ok(match (sums.complete, partial) {
            (Some(complete), Some(partial)) => complete + partial,
            (Some(sum), None) | (None, Some(sum)) => sum,
            (None, None) => host::zeros(placement.held.len(), copies.device()),
        })
    }

    /// One bucket travels while the next fills, which also keeps a fast rank from piling up gradients.
    fn send_bucket(&mut self) -> Result<()> {
        self.receive_bucket()?;
        let (params, gradients) = self.bucket.drain(..).unzip();
        let started = match self.mesh.shards.size() {
            1 => self.mesh.replicas.start(Collective::AllReduce, gradients)?,
            _ => self
                .mesh
                .shards
                .start(Collective::ReduceScatter, gradients)?,
        };
        self.in_flight = Some((params, started));
        Ok(())
    }

    fn receive_bucket(&mut self) -> Result<()> {
        let Some((params, started)) = self.in_flight.take() else {
            return Ok(());
        };
        for (param, gradient) in params.into_iter().zip(started.finish()?) {
            let sum = match self.reduced.remove(&param) {
                Some(earlier) => earlier + gradient,
                None => gradient,
            };
            self.reduced.insert(param, sum);
        }
        Ok(())
    }

    /// One parameter at a time, so that at most one gradient exists twice.
    fn all_reduce_over(
        &mut self,
        group: &Group,
        selects: impl Fn(&Placement) -> bool,
    ) -> Result<()> {
        for (param, gradient) in std::mem::take(&mut self.reduced) {
            let is_selected = selects(&self.plan.placements[&param]);
            self.reduced.insert(
                param,
                if is_selected {
                    group.run(Collective::AllReduce, gradient)?
                } else {
                    gradient
                },
            );
        }
        Ok(())
    }
}
