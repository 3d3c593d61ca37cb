//! Observing a rank's work, one micro-step at a time.
//!
//! Hooks see three kinds of event: a micro-step, a communication, and a phase of a step or a save.
//! A phase is also a `tracing` span, so one `phase!` feeds both the timeline and `RUST_LOG`.

use std::sync::Arc;
use std::time::Instant;

use ashloom_core::Batch;
use burn::Tensor;

use crate::error::{Error, HookError, Result};
use crate::schedule::Work;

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
    /// Among whom: `tensor`, `copies`, `data`, `context`, `experts`, `shards`, `replicas`,
    /// `pipeline`, `tied`, `stage` or `world`; or among the holders of the same experts,
    /// `expert_shards`, `expert_replicas` or `expert_stage`.
    pub group: &'static str,
    /// `all-reduce`, `reduce-scatter`, `all-gather`, `all-to-all`, `send`, `receive` or `exchange`.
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

/// One finished phase of a step or of a save.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    /// The global rank.
    pub rank: usize,
    /// The name of its `tracing` span.
    pub name: &'static str,
    /// Whether it ran on the thread that saves, beside the rank's own.
    pub in_background: bool,
    /// When it began.
    pub start: Instant,
    /// When it was done.
    pub end: Instant,
}

/// Watches an engine's work. Every rank calls it on its own thread, and it can change nothing that
/// it sees.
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

    /// Called after each phase. The thread that saves calls this too.
    #[doc(hidden)]
    fn on_phase(&self, _event: &Phase) -> Result<(), HookError> {
        Ok(())
    }
}

/// Runs `$work`, which gives a `Result`, inside a `tracing` span, and then tells the hooks.
///
/// This is a macro because a span's name must be a literal.
macro_rules! phase {
    ($hooks:expr, $name:literal, $work:expr) => {{
        let start = std::time::Instant::now();
        let result = tracing::debug_span!($name, rank = $hooks.rank).in_scope(|| $work);
        $hooks.phase_ended($name, start, result)
    }};
}
pub(crate) use phase;

/// The hooks of one rank.
#[derive(Clone)]
pub(crate) struct Hooks {
    pub rank: usize,
    all: Arc<[Arc<dyn MicroStepHook>]>,
    in_background: bool,
}

impl Hooks {
    pub(crate) fn new(rank: usize, all: &[Arc<dyn MicroStepHook>]) -> Self {
        Self {
            rank,
            all: all.into(),
            in_background: false,
        }
    }

    pub(crate) fn none(rank: usize) -> Self {
        Self::new(rank, &[])
    }

    /// The same hooks, for the thread that saves.
    pub(crate) fn in_background(&self) -> Self {
        Self {
            in_background: true,
            ..self.clone()
        }
    }

    pub(crate) fn micro_step(&self, event: &MicroStep) -> Result<()> {
        self.each(|hook| hook.on_micro_step(event))
    }

    /// Reports a communication that has just ended.
    pub(crate) fn communicated(
        &self,
        group: &'static str,
        operation: &'static str,
        values: usize,
        start: Instant,
        ready: Instant,
    ) -> Result<()> {
        let waited = ready - start;
        tracing::trace!(rank = self.rank, group, values, ?waited, "{operation}");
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

    /// Reports a phase that has just ended with `result`, unless it failed, and hands that back.
    pub(crate) fn phase_ended<T>(
        &self,
        name: &'static str,
        start: Instant,
        result: Result<T>,
    ) -> Result<T> {
        let value = result?;
        let event = Phase {
            rank: self.rank,
            name,
            in_background: self.in_background,
            start,
            end: Instant::now(),
        };
        self.each(|hook| hook.on_phase(&event))?;
        Ok(value)
    }

    fn each(&self, call: impl Fn(&dyn MicroStepHook) -> Result<(), HookError>) -> Result<()> {
        for hook in self.all.iter() {
            call(hook.as_ref()).map_err(|source| Error::hook(hook.name(), source))?;
        }
        Ok(())
    }
}
