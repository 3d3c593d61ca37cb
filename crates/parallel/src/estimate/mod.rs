//! What a layout will need, worked out from the model's declarations and the schedule, with no weights.

mod costs;
mod rank;

use std::collections::HashMap;

use ashloom_core::kernels::Precision;
use ashloom_core::{Model, StateSpec};
use costs::Costs;
pub use costs::flops_per_token;
use rank::{Rank, Sums};
use serde::Serialize;

use crate::pipeline::Stages;
use crate::{Layout, Result, Schedule, ScheduleKind, Training, Work};

const VALUE_BYTES: f64 = 4.0;
/// Operations that a rank does in the time that it sends one byte, within a machine and between machines. These are
/// about a current GPU's, and only order the layouts.
const FLOPS_PER_BYTE: [f64; 2] = [1000.0, 10_000.0];
const RANKS_PER_MACHINE: usize = 8;

/// A run, apart from its layout.
pub struct Workload<'a> {
    /// The model.
    pub model: &'a Model,
    /// How each of its parameters is trained.
    pub training: &'a [Option<Training>],
    /// Sequences per step.
    pub batch: usize,
    /// Tokens per sequence.
    pub seq_len: usize,
    /// The precision.
    pub precision: Precision,
    /// Whether it runs on the CPU's kernels.
    pub is_on_cpu: bool,
    /// Whether it is captured in graphs.
    pub has_graphs: bool,
    /// The memory budget of checkpoints, in bytes.
    pub budget: u64,
}

/// One rank's memory at its peak, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// Its share of the weights, and those that it has gathered.
    pub weights: u64,
    /// Its gradients, and those on their way to other ranks.
    pub gradients: u64,
    /// Its share of the optimizer's state.
    pub optimizer: u64,
    /// What it keeps for the backward pass, and works on.
    pub activations: u64,
    /// The peak, with buffers for saving and what the allocator wastes.
    pub total: u64,
}

/// What one layout needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    /// Of a rank on each stage.
    pub stages: Vec<Memory>,
    /// The most that one rank sends in a step.
    pub communication_bytes: u64,
    /// The share of a step that the average rank waits for other stages.
    pub idle: f64,
    /// The length of a step, in operations of one rank.
    pub time: f64,
}

/// A schedule's idle time, in micro-batches, and the most chunks' activations that each stage holds.
type Timing = (f64, Vec<usize>);

/// Estimates layouts, remembering what they have in common.
pub struct Estimator<'a> {
    work: Workload<'a>,
    /// For each parameter, its state that is sharded with it as a multiple of it, and its other state in values.
    state: Vec<Option<(f64, f64)>>,
    costs: HashMap<(usize, bool), Costs>,
    timings: HashMap<(String, usize, usize, usize), Timing>,
}

impl<'a> Estimator<'a> {
    /// For layouts that all cut the same axes.
    pub fn new(work: Workload<'a>) -> Self {
        let sizes = |specs: Vec<StateSpec>| {
            let shaped = specs
                .iter()
                .filter_map(|spec| spec.shape.as_ref())
                .map(|shape| shape.iter().product::<usize>() as f64);
            (
                specs.iter().filter(|spec| spec.shape.is_none()).count() as f64,
                shaped.sum(),
            )
        };
        let params = work.model.params().iter().zip(work.training);
        let state = params
            .map(|(param, training)| Some(sizes(training.as_ref()?.optimizer.state(param))))
            .collect();
        Self {
            work,
            state,
            costs: HashMap::new(),
            timings: HashMap::new(),
        }
    }

    /// The bytes of the weights and the optimizer's state, which is the same under every layout.
    pub fn checkpoint_bytes(&self) -> u64 {
        let values = self
            .state
            .iter()
            .map(|state| state.unwrap_or_default())
            .zip(self.work.model.params());
        (VALUE_BYTES
            * values
                .map(|((times, other), param)| (1.0 + times) * param.count() as f64 + other)
                .sum::<f64>()) as u64
    }

    /// Once a pipeline is full, further micro-batches add neither idle time nor, but under GPipe, activations.
    fn timing(&mut self, layout: &Layout, micro_batches: usize) -> Result<Timing> {
        let simulated = micro_batches.min(2 * layout.pp);
        let key = (
            layout.schedule.to_string(),
            layout.pp,
            layout.chunks(),
            simulated,
        );
        if !self.timings.contains_key(&key) {
            let (schedule, thirds) = (
                Schedule::of(layout, simulated)?,
                (3 * layout.chunks() / layout.pp) as f64,
            );
            let idle =
                schedule.idle_time(|work| if work == Work::Backward { 2.0 } else { 1.0 }) / thirds;
            self.timings.insert(
                key.clone(),
                (
                    idle,
                    (0..layout.pp)
                        .map(|stage| schedule.peak_activations(stage))
                        .collect(),
                ),
            );
        }
        let (idle, peaks) = self.timings[&key].clone();
        Ok((
            idle,
            if layout.schedule == ScheduleKind::Gpipe {
                vec![micro_batches; layout.pp]
            } else {
                peaks
            },
        ))
    }

    /// `layout` must have passed [`Layout::check`], and `micro_batch` must come from [`Layout::micro_batch_size`].
    pub fn of(&mut self, layout: &Layout, micro_batch: usize) -> Result<Estimate> {
        let Workload {
            model,
            batch,
            seq_len,
            ..
        } = self.work;
        let (stages, micro_batches) =
            (Stages::new(layout, model)?, batch / layout.dp / micro_batch);
        let (idle, peaks) = self.timing(layout, micro_batches)?;
        let key = (layout.tp, layout.sequence_parallel);
        self.costs
            .entry(key)
            .or_insert_with(|| Costs::of(model, layout));
        let (costs, tokens) = (&self.costs[&key], micro_batch * seq_len);
        let mut sums = vec![Sums::default(); layout.pp];
        for (param, (&held, state)) in model
            .params()
            .iter()
            .zip(costs.held.iter().zip(&self.state))
        {
            stages
                .holders(param)
                .iter()
                .for_each(|&stage| sums[stage].add(held, *state, layout.shards() as f64));
        }
        let ranks = (0..layout.pp).map(|stage| {
            let parts = stages.parts_on(stage).collect();
            Rank {
                work: &self.work,
                layout,
                costs,
                parts,
                sums: sums[stage],
                tokens,
                micro_batches,
                chunks_held: peaks[stage],
            }
        });
        let (mut estimate, mut busy, mut slowest, mut sending) = (
            Estimate {
                stages: Vec::new(),
                communication_bytes: 0,
                idle: 0.0,
                time: 0.0,
            },
            0.0,
            0f64,
            0f64,
        );
        for rank in ranks {
            let ([tensor, other], flops) = (rank.bytes_sent(), rank.flops());
            let slowness = |ranks| FLOPS_PER_BYTE[usize::from(ranks > RANKS_PER_MACHINE)];
            sending = sending.max(tensor * slowness(layout.tp) + other * slowness(layout.ranks()));
            (busy, slowest) = (
                busy + flops * micro_batches as f64 / layout.pp as f64,
                slowest.max(flops),
            );
            estimate.communication_bytes =
                estimate.communication_bytes.max((tensor + other) as u64);
            estimate.stages.push(rank.memory());
        }
        let computing = slowest * (micro_batches as f64 + idle);
        Ok(Estimate {
            idle: (1.0 - busy / computing).max(0.0),
            time: computing + sending,
            ..estimate
        })
    }
}
