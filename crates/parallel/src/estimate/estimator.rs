//! Puts the stages of a layout together: a step is as slow as its slowest stage, plus idle time and
//! communication.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ashloom_core::Param;

use super::costs::Costs;
use super::stage::{Holdings, Stage, StateSize, VALUE_BYTES};
use super::time::StageTime;
use super::traffic::Traffic;
use super::types::{Estimate, Workload};
use crate::error::Result;
use crate::layout::{Layout, ScheduleKind};
use crate::plan::{Stages, Training};
use crate::schedule::{Schedule, Work};

/// What simulating a schedule shows.
#[derive(Clone)]
struct Timing {
    /// Its idle time, in micro-batches.
    idle: f64,
    /// By stage, the most chunks whose activations wait at one time.
    chunks_waiting: Vec<usize>,
}

/// All that a [`Timing`] depends on.
#[derive(PartialEq, Eq, Hash)]
struct TimingKey {
    schedule: ScheduleKind,
    pp: usize,
    chunks: usize,
    micro_batches: usize,
}

/// Estimates layouts, remembering what they have in common.
pub struct Estimator<'a> {
    work: Workload<'a>,
    /// By parameter; `None` for a frozen one.
    state_sizes: Vec<Option<StateSize>>,
    /// By `tp`, `ep` and `sequence_parallel`.
    costs: HashMap<(usize, usize, bool), Costs>,
    timings: HashMap<TimingKey, Timing>,
}

impl<'a> Estimator<'a> {
    /// For layouts that all cut the same axes.
    pub fn new(work: Workload<'a>) -> Self {
        let mut state_sizes = Vec::new();
        for (param, training) in work.model.params().iter().zip(work.training) {
            state_sizes.push(
                training
                    .as_ref()
                    .map(|training| state_size(param, training)),
            );
        }
        Self {
            work,
            state_sizes,
            costs: HashMap::new(),
            timings: HashMap::new(),
        }
    }

    /// The bytes of the weights and the optimizer's state, which are the same under every layout.
    pub fn checkpoint_bytes(&self) -> u64 {
        let mut values = 0.0;
        for (param, state) in self.work.model.params().iter().zip(&self.state_sizes) {
            let state = state.unwrap_or_default();
            values += (1.0 + state.per_value) * param.count() as f64 + state.other_values;
        }
        (VALUE_BYTES * values) as u64
    }

    /// `layout` must have passed [`Layout::check`], and `micro_batch` must come from
    /// [`Layout::micro_batch_size`].
    pub fn of(&mut self, layout: &Layout, micro_batch: usize) -> Result<Estimate> {
        let model = self.work.model;
        let stages = Stages::new(layout, model)?;
        let micro_batches = self.work.batch / layout.dp / micro_batch;
        let timing = self.timing(layout, micro_batches)?;
        let costs = self
            .costs
            .entry((layout.tp, layout.ep, layout.sequence_parallel));
        let costs = &*costs.or_insert_with(|| Costs::of(model, layout));

        let mut holdings = vec![Holdings::default(); layout.pp];
        for (param, &state) in model.params().iter().zip(&self.state_sizes) {
            let sharding = layout.sharding(layout.holders_of(param));
            for &stage in stages.using(param) {
                holdings[stage].add(costs.held[param.index()], state, sharding);
            }
        }

        let stage_at = |stage: usize| Stage {
            work: &self.work,
            layout,
            costs,
            parts: stages.parts_on(stage).collect(),
            holdings: holdings[stage],
            tokens: micro_batch * self.work.seq_len.div_ceil(layout.cp),
            micro_batches,
            chunks_waiting: timing.chunks_waiting[stage],
        };
        Ok(combine(
            (0..layout.pp).map(stage_at),
            layout,
            micro_batches,
            timing.idle,
        ))
    }

    fn timing(&mut self, layout: &Layout, micro_batches: usize) -> Result<Timing> {
        // Once a pipeline is full, further micro-batches add neither idle time nor activations.
        let simulated = micro_batches.min(2 * layout.pp);
        let key = TimingKey {
            schedule: layout.schedule,
            pp: layout.pp,
            chunks: layout.chunks(),
            micro_batches: simulated,
        };
        let mut timing = match self.timings.entry(key) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(entry) => entry.insert(simulate(layout, simulated)?).clone(),
        };
        // GPipe is the exception: it holds the activations of them all.
        if layout.schedule == ScheduleKind::Gpipe {
            timing.chunks_waiting.fill(micro_batches);
        }
        Ok(timing)
    }
}

fn state_size(param: &Param, training: &Training) -> StateSize {
    let mut size = StateSize::default();
    for spec in training.state_specs(param) {
        match spec.shape {
            Some(shape) => size.other_values += shape.iter().product::<usize>() as f64,
            None => size.per_value += 1.0,
        }
    }
    size
}

fn simulate(layout: &Layout, micro_batches: usize) -> Result<Timing> {
    let schedule = Schedule::of(layout, micro_batches)?;
    // A chunk's forward pass takes one unit of time, and each half of its backward pass another.
    let idle_units = schedule.idle_time(|work| if work == Work::Backward { 2.0 } else { 1.0 });
    let units_per_micro_batch = 3 * layout.chunks() / layout.pp;
    Ok(Timing {
        idle: idle_units / units_per_micro_batch as f64,
        chunks_waiting: (0..layout.pp)
            .map(|stage| schedule.peak_activations(stage))
            .collect(),
    })
}

/// `idle` is the schedule's idle time, in micro-batches.
fn combine<'a>(
    stages: impl Iterator<Item = Stage<'a>>,
    layout: &Layout,
    micro_batches: usize,
    idle: f64,
) -> Estimate {
    let mut memories = Vec::new();
    let mut communication_bytes = 0;
    let mut slowest_micro_batch = 0f64;
    let mut slowest_once = 0f64;
    let mut mean_busy_time = 0.0;
    for stage in stages {
        memories.push(stage.memory());
        let traffic = Traffic::of(&stage);
        communication_bytes = communication_bytes.max(traffic.total(&stage) as u64);

        let time = StageTime::of(&stage, &traffic);
        slowest_micro_batch = slowest_micro_batch.max(time.micro_batch);
        slowest_once = slowest_once.max(time.once);
        mean_busy_time += time.micro_batch * micro_batches as f64 / layout.pp as f64;
    }

    let pipeline_time = slowest_micro_batch * (micro_batches as f64 + idle);
    Estimate {
        stages: memories,
        communication_bytes,
        idle: (1.0 - mean_busy_time / pipeline_time).max(0.0),
        seconds: pipeline_time + slowest_once,
    }
}
