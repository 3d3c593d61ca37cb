//! A frozen model's forward passes, in step with those of the trained model.
//!
//! The frozen model has as many chunks as the trained one. Each forward action runs the frozen chunk first, and
//! the activations of both travel in one message. So the frozen model adds no pipeline bubble, and nothing of it
//! waits in memory but the logits that the trained head is about to read.

use std::sync::{Arc, Mutex};

use ashloom_core::engine::{Activations, Counts, Divisor, InputCache, StepInputs, Term};
use ashloom_core::{Logits, Model};

use super::around::Gather;
use crate::data_parallel::Gatherer;
use crate::error::Result;
use crate::mesh::Mesh;
use crate::runner::{AroundParts, PartRunner};
use crate::state::Stores;

/// One rank's share of a frozen model.
pub(crate) struct FrozenRunner {
    pub runner: PartRunner,
    /// The trained model's stores.
    pub trained: Stores,
}

/// What a chunk of the frozen model gives.
#[derive(Default)]
pub(super) struct FrozenOutput {
    /// Empty after the head.
    pub activations: Activations,
    /// From the head.
    pub logits: Option<Logits>,
    /// The checks among the chunk's terms. Its losses and metrics are not the run's.
    pub checks: Vec<Term>,
}

/// A frozen model during one batch.
pub(super) struct FrozenRun<'a> {
    runner: &'a PartRunner,
    gather: Gather,
}

impl<'a> FrozenRun<'a> {
    pub(super) fn new(frozen: &'a FrozenRunner, mesh: &Arc<Mesh>) -> Self {
        let runtime = &frozen.runner.runtime;
        let mut gatherer =
            Gatherer::new(runtime.plan.clone(), mesh.clone(), runtime.weights.clone());
        if let Some(first) = &frozen.trained.first_weights {
            gatherer = gatherer.sharing_with(frozen.trained.weights.clone(), first.changed.clone());
        }
        Self {
            runner: &frozen.runner,
            gather: Gather(Arc::new(Mutex::new(gatherer))),
        }
    }

    pub(super) fn model(&self) -> &Model {
        &self.runner.runtime.plan.model
    }

    pub(super) fn forward(
        &self,
        chunk: usize,
        inputs: StepInputs,
        input: Activations,
    ) -> Result<FrozenOutput> {
        let plan = &self.runner.runtime.plan;
        // Without a global batch, layers skip their auxiliary losses.
        let inputs = StepInputs {
            counts: Counts::default(),
            ..inputs
        };
        let input_cache = InputCache::default();
        let mut pass = self.runner.pass(inputs, &input_cache);
        pass.sequence_parallel = plan.layout.sequence_parallel;
        pass.context_parallel = plan.layout.cp > 1;

        let parts = plan.stages.parts_of(chunk);
        let head = plan.head();
        let before_head = parts.start..parts.end.min(head);
        let forward = self
            .runner
            .forward(&pass, before_head, input, false, &self.gather)?;
        let mut output = FrozenOutput {
            checks: forward.terms,
            ..FrozenOutput::default()
        };

        if parts.contains(&head) {
            self.gather.before(head, None)?;
            let (logits, terms) = pass.detached_logits(&plan.model, forward.output)?;
            self.gather.after(head)?;
            output.logits = Some(logits);
            output.checks.extend(terms);
        } else {
            output.activations = forward.output;
        }
        output.checks.retain(|term| term.divisor == Divisor::Check);
        Ok(output)
    }
}
