//! Sums gradients over every rank that contributed to them, in buckets, while the backward pass goes on.

use std::collections::BTreeMap;

use ashloom_core::engine::host;
use burn::Tensor;

use crate::comm::{Collective, Group, Started};
use crate::{Engine, Result, Shard};

/// A bucket is sent when it has this many values, or a quarter of the rank's.
pub(crate) const BUCKET_VALUES: usize = 4 << 20;

pub(crate) struct Reducer<'a> {
    engine: &'a Engine,
    /// For each trainable parameter here, the backward passes that are still to add to it.
    passes_left: BTreeMap<usize, usize>,
    bucket: Vec<(usize, Tensor<1>)>,
    bucket_values: usize,
    in_flight: Option<(Vec<usize>, Started)>,
    /// Each gradient's window, summed so far.
    reduced: BTreeMap<usize, Tensor<1>>,
}

impl<'a> Reducer<'a> {
    pub(crate) fn new(engine: &'a Engine, micro_batches: usize) -> Self {
        let mut passes_left = BTreeMap::new();
        for part in engine.stages.parts_on(engine.mesh.at.stage) {
            for &param in engine.model.parts()[part].params().iter().filter(|&&param| engine.runtime.trains(param)) {
                *passes_left.entry(param).or_default() += micro_batches;
            }
        }
        let values: usize = passes_left.keys().map(|param| engine.shards[param].held.len()).sum();
        // ZeRO 2 and 3 hold whole gradients for one part at a time.
        let bucket_values = if engine.shards_gradients() { 0 } else { BUCKET_VALUES.min(values / 4) };
        Self { engine, passes_left, bucket: Vec::new(), bucket_values, in_flight: None, reduced: BTreeMap::new() }
    }

    /// Notes that `part` has added one micro-batch's weight gradients.
    pub(crate) fn part_done(&mut self, part: usize) -> Result<()> {
        let engine = self.engine;
        for param in engine.model.parts()[part].params() {
            let Some(left) = self.passes_left.get_mut(param) else { continue };
            *left -= 1;
            if *left == 0 || engine.shards_gradients() {
                self.bucket.push((*param, self.summed_over_copies(&engine.shards[param])?));
            }
        }
        if self.bucket.iter().map(|(_, gradient)| gradient.dims()[0]).sum::<usize>() > self.bucket_values {
            self.send_bucket()?;
        }
        Ok(())
    }

    /// This rank's window of each complete gradient.
    pub(crate) fn finish(mut self) -> Result<BTreeMap<usize, Tensor<1>>> {
        self.send_bucket()?;
        self.receive_bucket()?;
        let Engine { mesh, stages, shards, .. } = self.engine;
        if mesh.shards.size() > 1 {
            self.sum_over(&mesh.replicas, |_| true)?;
        }
        for (holders, group) in &mesh.tied {
            self.sum_over(group, |param| stages.holders(&shards[&param].param) == holders)?;
        }
        Ok(self.reduced)
    }

    fn summed_over_copies(&self, shard: &Shard) -> Result<Tensor<1>> {
        let sums = self.engine.runtime.take_accumulator(shard.param.index());
        let copies = &self.engine.mesh.copies[&shard.copy.count];
        let partial = sums.partial.map(|partial| copies.run(Collective::AllReduce, partial)).transpose()?;
        let sum = sums.complete.into_iter().chain(partial).reduce(|complete, partial| complete + partial);
        Ok(sum.unwrap_or_else(|| host::zeros(shard.held.len(), &self.engine.device())))
    }

    /// One bucket travels while the next fills, which also keeps a fast rank from piling up gradients.
    fn send_bucket(&mut self) -> Result<()> {
        self.receive_bucket()?;
        let (mesh, (params, gradients)) = (&self.engine.mesh, self.bucket.drain(..).unzip());
        let started = match mesh.shards.size() {
            1 => mesh.replicas.start(Collective::AllReduce, gradients)?,
            _ => mesh.shards.start(Collective::ReduceScatter, gradients)?,
        };
        self.in_flight = Some((params, started));
        Ok(())
    }

    fn receive_bucket(&mut self) -> Result<()> {
        let Some((params, started)) = self.in_flight.take() else { return Ok(()) };
        for (param, gradient) in params.into_iter().zip(started.finish()?) {
            let sum = self.reduced.remove(&param).into_iter().fold(gradient, |gradient, earlier| earlier + gradient);
            self.reduced.insert(param, sum);
        }
        Ok(())
    }

    /// One parameter at a time, so that only one gradient exists twice.
    fn sum_over(&mut self, group: &Group, selects: impl Fn(usize) -> bool) -> Result<()> {
        for (_, gradient) in self.reduced.iter_mut().filter(|(param, _)| selects(**param)) {
            *gradient = group.run(Collective::AllReduce, gradient.clone())?;
        }
        Ok(())
    }
}
