//! A rank's graphs: one for each chunk, direction and shape of micro-batch, captured at first use.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::{Arc, Mutex};

use ashloom_core::engine::{GradientPlacement, Runtime};
use burn::Tensor;

use super::buffers::{Buffers, GraphCall, copy_of, overwrite};
use super::capture::Graph;
use super::work::{ChunkWork, Results};
use crate::error::{Error, Result};
use crate::lock::lock;
use crate::runner::PartRunner;
use crate::runtime::RankRuntime;
use crate::state::{Contribution, WeightStore};

/// Each shape needs memory for all of its activations.
const MOST_SHAPES: usize = 8;

/// The work that a graph does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    chunk: usize,
    is_backward: bool,
}

/// The shape of a micro-batch.
#[derive(PartialEq, Eq, Hash)]
struct Shape {
    rows: usize,
    seq_len: usize,
    /// The samples' extra fields, with their lengths.
    fields: Vec<(String, usize)>,
}

struct Captured {
    graph: Graph,
    buffers: Arc<Mutex<Buffers>>,
}

#[derive(Default)]
pub(crate) struct Graphs {
    captured: HashMap<Kind, HashMap<Shape, Captured>>,
    /// The copies of the weights that the graphs read, by parameter.
    weights: HashMap<usize, Tensor<1>>,
    /// The parameters whose copies have been brought up to date in this step.
    refreshed: HashSet<usize>,
}

impl Graphs {
    /// Notes that the weights may have been updated.
    pub(crate) fn begin_step(&mut self) {
        self.refreshed.clear();
    }

    /// Replays the graph for `call`, and adds any gradients of the weights to the runner's. The
    /// chunk's weights must be gathered.
    pub(crate) fn run(&mut self, runner: &PartRunner, call: GraphCall) -> Result<Results> {
        let runtime = &runner.runtime;
        self.refresh_weights(runtime, call.chunk)?;

        let kind = Kind {
            chunk: call.chunk,
            is_backward: call.grad_output.is_some(),
        };
        let by_shape = self.captured.entry(kind).or_default();
        let shape_count = by_shape.len();
        let captured = match by_shape.entry(Shape::of(&call)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) if shape_count < MOST_SHAPES => {
                entry.insert(capture(runner, &self.weights, &call)?)
            }
            Entry::Vacant(_) => {
                return Err(Error::Layout(format!(
                    "graphs cannot capture more than {MOST_SHAPES} shapes of micro-batch; pad them, or leave out --graphs"
                )));
            }
        };
        lock(&captured.buffers).refill(call, &runtime.device());
        let mut results = captured.graph.replay()?;

        // The next replay overwrites the results, so all that is kept of them is copied.
        for (param, gradient) in mem::take(&mut results.grad_weights) {
            let job = Box::new(move |sum: Option<Tensor<1>>| match sum {
                Some(sum) => Ok(sum + gradient),
                None => Ok(copy_of(&gradient)),
            });
            runtime.gradients.add(Contribution {
                param,
                placement: GradientPlacement::Replicated,
                job,
            })?;
        }
        for tensor in &mut results.output.tensors {
            *tensor = copy_of(tensor);
        }
        for term in &mut results.terms {
            term.sum = copy_of(&term.sum);
        }
        Ok(results)
    }

    /// Copies the chunk's weights to where the graphs read them, once a step.
    fn refresh_weights(&mut self, runtime: &RankRuntime, chunk: usize) -> Result<()> {
        let plan = &runtime.plan;
        for &param in plan
            .stages
            .parts_of(chunk)
            .flat_map(|part| plan.params_of(part))
        {
            if !self.refreshed.insert(param) {
                continue;
            }
            let current = runtime.value(plan.param(param))?;
            match self.weights.entry(param) {
                Entry::Occupied(copy) => overwrite(copy.get(), current),
                Entry::Vacant(entry) => {
                    entry.insert(copy_of(&current));
                }
            }
        }
        Ok(())
    }
}

impl Shape {
    fn of(call: &GraphCall) -> Self {
        let batch = call.step_inputs.batch;
        let fields = batch.samples()[0].fields.iter();
        Self {
            rows: batch.rows().len(),
            seq_len: batch.seq_len(),
            fields: fields
                .map(|(name, values)| (name.clone(), values.len()))
                .collect(),
        }
    }
}

/// Captures the work of `call`, on a runner that reads `weight_copies` and has gradients of its own.
fn capture(
    runner: &PartRunner,
    weight_copies: &HashMap<usize, Tensor<1>>,
    call: &GraphCall,
) -> Result<Captured> {
    let plan = &runner.runtime.plan;
    let parts = plan.stages.parts_of(call.chunk);
    let weights = WeightStore::new(runner.kernels.clone());
    for &param in parts.clone().flat_map(|part| plan.params_of(part)) {
        weights.set_gathered(param, weight_copies[&param].clone());
    }
    let runtime = RankRuntime {
        weights: Arc::new(weights),
        gradients: Arc::default(),
        ..RankRuntime::clone(&runner.runtime)
    };

    let buffers = Arc::new(Mutex::new(Buffers::like(call)));
    let work = ChunkWork {
        runner: PartRunner {
            runtime: Arc::new(runtime),
            ..runner.clone()
        },
        parts,
        batch: call.step_inputs.batch.clone(),
        counts: call.step_inputs.counts,
        step: call.step_inputs.step,
        buffers: buffers.clone(),
    };
    let graph = Graph::capture(&runner.runtime.device(), work)?;
    Ok(Captured { graph, buffers })
}
