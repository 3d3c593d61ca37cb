//! Observing a rank's work, one micro-step at a time.

use std::sync::Arc;
use std::time::Instant;

use ashloom_core::Batch;
use burn::Tensor;

use crate::{Error, Result, Work};

/// Any error of a hook's. It stops all ranks.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

/// Whether a piece of work is about to start or has just finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Edge {
    /// Its input has arrived.
    Begin,
    /// Its output is not yet sent.
    End,
}

/// The beginning or end of one chunk's work on one micro-batch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MicroStep<'a> {
    /// The global rank.
    pub rank: usize,
    /// The step, from 1.
    pub step: u64,
    /// Forward, or one of the kinds of backward.
    pub work: Work,
    /// Begin or end.
    pub edge: Edge,
    /// The micro-batch's number within the step.
    pub micro_batch: usize,
    /// The chunk of blocks.
    pub chunk: usize,
    /// The pipeline stage.
    pub stage: usize,
    /// Training rather than evaluation.
    pub training: bool,
    /// Whether this is the chunk's first micro-batch of the step, for this kind of work.
    pub is_first: bool,
    /// Whether it is the last.
    pub is_last: bool,
    /// The micro-batch's samples.
    pub batch: &'a Batch,
    /// The work's input or output as this rank holds it, the hidden state first: activations going forward, their
    /// gradients going backward. Empty before the embedding and after the head.
    pub tensors: &'a [Tensor<3>],
}

/// One finished communication.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Communication {
    /// The global rank.
    pub rank: usize,
    /// Among whom: `tensor`, `copies`, `data`, `shards`, `replicas`, `pipeline`, `tied` or `world`.
    pub group: &'static str,
    /// `all-reduce`, `reduce-scatter`, `all-gather`, `send`, `receive` or `exchange`.
    pub operation: &'static str,
    /// How many values this rank gave, or for `receive` got.
    pub values: usize,
    /// When the rank turned to it.
    pub start: Instant,
    /// When it stopped waiting for other ranks.
    pub ready: Instant,
    /// When it was done.
    pub end: Instant,
}

/// Watches an engine's work. Every rank calls it, on its own thread, and nothing that it sees can be changed.
pub trait MicroStepHook: Send + Sync {
    /// The name in error messages.
    fn name(&self) -> &str {
        std::any::type_name::<Self>()
    }

    /// Called around each chunk's work on each micro-batch, also without a pipeline.
    fn on_micro_step(&self, _event: &MicroStep) -> Result<(), HookError> {
        Ok(())
    }

    /// Called after each communication.
    fn on_communication(&self, _event: &Communication) -> Result<(), HookError> {
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct Hooks {
    pub rank: usize,
    pub all: Arc<[Arc<dyn MicroStepHook>]>,
}

impl Hooks {
    pub(crate) fn micro_step(&self, event: &MicroStep) -> Result<()> {
        self.each(|hook| hook.on_micro_step(event))
    }

    pub(crate) fn communicated(
        &self,
        group: &'static str,
        operation: &'static str,
        values: usize,
        start: Instant,
        ready: Instant,
    ) -> Result<()> {
        let event = Communication {
            rank: self.rank,
            group,
            operation,
            values,
            start,
            ready,
            end: Instant::now(),
        };
        self.each(|hook| hook.on_communication(&event))
    }

    fn each(&self, call: impl Fn(&dyn MicroStepHook) -> Result<(), HookError>) -> Result<()> {
        self.all
            .iter()
            .try_for_each(|hook| call(&**hook).map_err(|source| Error::hook(hook.name(), source)))
    }
}
