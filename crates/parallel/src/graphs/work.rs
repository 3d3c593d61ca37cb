//! What a graph computes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ashloom_core::Batch;
use ashloom_core::engine::{Activations, Counts, StepInputs, Term};
use burn::Tensor;

use super::buffers::Buffers;
use crate::error::{Error, Result};
use crate::lock::lock;
use crate::runner::{AroundParts, PartRunner};

#[derive(Clone, Default)]
pub(crate) struct Results {
    /// The chunk's output, or the gradient of its input.
    pub output: Activations,
    pub terms: Vec<Term>,
    /// By parameter.
    pub(super) grad_weights: BTreeMap<usize, Tensor<1>>,
}

/// One pass of one chunk. It owns every tensor that it reads, which keeps them in place for as long
/// as its graph lives.
pub(super) struct ChunkWork {
    /// A runner with stores of its own, which hold the graphs' copies of the weights.
    pub runner: PartRunner,
    pub parts: Range<usize>,
    /// The micro-batch at the time of the capture. Later ones reach the graph through `buffers`.
    pub batch: Batch,
    pub counts: Counts,
    pub step: u64,
    pub buffers: Arc<Mutex<Buffers>>,
}

/// A graph's weights are in memory already, and its gradients are reduced after the replay.
#[derive(Clone)]
struct NothingAround;

impl AroundParts for NothingAround {}

impl ChunkWork {
    pub(super) fn run(&self) -> Result<Results> {
        let buffers = lock(&self.buffers);
        let seed = self.runner.runtime.plan.seed;
        let inputs = StepInputs {
            batch: &self.batch,
            counts: self.counts,
            seed,
            step: self.step,
            // A model that reads the epoch is refused below.
            epoch: 0.0,
        };
        let mut pass = self.runner.pass(inputs, &buffers.input_cache);
        pass.training = self.runner.allows_dropout();

        let input = buffers.input.clone();
        let needs_backward = buffers.grad_output.is_some();
        let forward = self.runner.forward(
            &pass,
            self.parts.clone(),
            input,
            needs_backward,
            &NothingAround,
        )?;
        if buffers.input_cache.depends_on_step() {
            return Err(Error::Layout(
                "graphs cannot capture a model that reads `ctx.step()` or `ctx.epoch()`; leave out --graphs".into(),
            ));
        }

        let Some(grad_output) = buffers.grad_output.clone() else {
            return Ok(Results {
                output: forward.output,
                terms: forward.terms,
                grad_weights: BTreeMap::new(),
            });
        };
        let grad_input = self
            .runner
            .backward(&pass, forward.saved, grad_output, &NothingAround)?;
        Ok(Results {
            output: Activations {
                tensors: grad_input,
                carried: Vec::new(),
            },
            terms: Vec::new(),
            grad_weights: self.take_weight_gradients(),
        })
    }

    fn take_weight_gradients(&self) -> BTreeMap<usize, Tensor<1>> {
        let runtime = &self.runner.runtime;
        let params: BTreeSet<_> = self
            .parts
            .clone()
            .flat_map(|part| runtime.plan.params_of(part))
            .collect();
        let mut gradients = BTreeMap::new();
        for &param in params {
            // Without tensor parallelism there are no partial sums.
            if let Some(gradient) = runtime.gradients.take_accumulator(param).complete {
                gradients.insert(param, gradient);
            }
        }
        gradients
    }
}
