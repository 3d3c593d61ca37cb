//! What a graph computes.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use ashloom_core::engine::{
    Activations, CachedInput, Counts, InputCache, Pass, Record, StepInputs, Term,
};
use ashloom_core::kernels::Kernels;
use ashloom_core::{Batch, Model};
use burn::Tensor;
use burn::tensor::Device;

use super::capture::{copy_of, overwrite};
use crate::runtime::RankRuntime;
use crate::{Engine, Error, Result};

/// All that a graph reads, besides the weights.
pub(super) struct Buffers {
    input: Activations,
    /// Of the output, for a backward graph.
    gradients: Option<Vec<Tensor<3>>>,
    input_cache: InputCache,
}

#[derive(Clone, Default)]
pub(crate) struct Results {
    /// The chunk's output, or the gradient of its input.
    pub output: Activations,
    pub terms: Vec<Term>,
    /// By parameter.
    pub(super) of_weights: Vec<(usize, Tensor<1>)>,
}

impl Buffers {
    pub(super) fn like(input: &Activations, gradients: Option<&[Tensor<3>]>) -> Self {
        let copies = |tensors: &[Tensor<3>]| tensors.iter().map(copy_of).collect();
        let input = Activations {
            tensors: copies(&input.tensors),
            carried: input.carried.clone(),
        };
        Self {
            input,
            gradients: gradients.map(copies),
            input_cache: InputCache::default(),
        }
    }

    pub(super) fn refill(
        &self,
        inputs: StepInputs,
        device: &Device,
        input: Activations,
        gradients: Option<Vec<Tensor<3>>>,
    ) {
        let own = self
            .input
            .tensors
            .iter()
            .chain(self.gradients.iter().flatten());
        own.zip(
            input
                .tensors
                .into_iter()
                .chain(gradients.into_iter().flatten()),
        )
        .for_each(|(own, new)| overwrite(own, new));
        for pair in self.input_cache.rebuild(inputs, device) {
            match pair {
                (CachedInput::Floats(own), CachedInput::Floats(new)) => overwrite(&own, new),
                (CachedInput::Ints(own), CachedInput::Ints(new)) => overwrite(&own, new),
                _ => unreachable!("a recipe keeps its type"),
            }
        }
    }
}

/// It owns every tensor that it reads, which keeps them in place for as long as its graph lives.
pub(super) struct ChunkWork {
    model: Arc<Model>,
    runtime: Arc<RankRuntime>,
    kernels: Arc<dyn Kernels>,
    /// Each part, and what its backward pass must give.
    parts: Vec<(usize, Record)>,
    recompute: bool,
    /// The facts at the capture.
    batch: Batch,
    numbers: (Counts, u64, u64),
    buffers: Arc<Mutex<Buffers>>,
}

impl ChunkWork {
    pub(super) fn new(
        engine: &Engine,
        parts: Range<usize>,
        runtime: RankRuntime,
        inputs: StepInputs,
        buffers: Arc<Mutex<Buffers>>,
    ) -> Self {
        Self {
            model: engine.plan.model.clone(),
            runtime: Arc::new(runtime),
            kernels: engine.kernels.clone(),
            parts: parts
                .map(|part| (part, engine.plan.record_of(part)))
                .collect(),
            recompute: engine.layout().recompute,
            batch: inputs.batch.clone(),
            numbers: (inputs.counts, inputs.seed, inputs.step),
            buffers,
        }
    }

    pub(super) fn run(&self) -> Result<Results> {
        let (buffers, (counts, seed, step)) = (
            self.buffers.lock().unwrap_or_else(PoisonError::into_inner),
            self.numbers,
        );
        let inputs = StepInputs {
            batch: &self.batch,
            counts,
            seed,
            step,
        };
        let pass = Pass {
            training: true,
            ..Pass::new(
                &self.model,
                self.runtime.clone(),
                self.kernels.clone(),
                inputs,
                &buffers.input_cache,
            )
        };
        let (mut x, mut terms, mut saved) = (buffers.input.clone(), Vec::new(), Vec::new());
        for &(part, record) in &self.parts {
            let records_now = buffers.gradients.is_some() && !self.recompute;
            let step = pass.forward(
                part,
                x.clone(),
                if records_now { record } else { Record::Nothing },
            )?;
            saved.extend((record != Record::Nothing).then_some((part, record, x, step.tape)));
            terms.extend(step.terms);
            x = step.output;
        }
        if buffers.input_cache.depends_on_step() {
            return Err(Error::Layout(
                "graphs cannot capture a model that reads `ctx.step()`; leave out --graphs".into(),
            ));
        }
        let Some(mut gradients) = buffers.gradients.clone() else {
            return Ok(Results {
                output: x,
                terms,
                ..Results::default()
            });
        };
        for (part, record, input, tape) in saved.into_iter().rev() {
            let tape = if tape.is_some() {
                tape
            } else {
                pass.forward(part, input, record)?.tape
            };
            gradients = tape
                .ok_or_else(|| Error::Misuse("a part recorded nothing".into()))?
                .backward(gradients)?;
        }
        let params: BTreeSet<_> = self
            .parts
            .iter()
            .flat_map(|&(part, _)| self.model.parts()[part].params())
            .collect();
        let of_weights = params.into_iter().filter_map(|&param| {
            Some((
                param,
                self.runtime.gradients.take_accumulator(param).complete?,
            ))
        });
        Ok(Results {
            output: Activations {
                tensors: gradients,
                carried: Vec::new(),
            },
            terms: Vec::new(),
            of_weights: of_weights.collect(),
        })
    }
}
