//! What the executor is asked for, and what it gives back.

use std::cell::RefCell;
use std::collections::BTreeMap;

use ashloom_core::Batch;
use ashloom_core::engine::{Counts, Guess, KvCache, Term};
use burn::Tensor;

use crate::layout::Layout;
use crate::schedule::{Action, Schedule, forward_actions};

/// What the micro-batches are run for.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Gradients {
        schedule: &'a Schedule,
        /// How many training steps this engine has begun, this one included; 0 in a rehearsal.
        steps_begun: u64,
    },
    Loss,
    Logits {
        wanted: Wanted<'a>,
        cache: Option<&'a RefCell<KvCache>>,
    },
    /// The output of each part but the head.
    HiddenStates,
}

/// What is wanted of the logits.
#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    All,
    LastPosition,
    LogProbs(&'a [Guess]),
}

/// One batch to run.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub goal: Goal<'a>,
    /// The step of the run, which keys the dropout masks.
    pub step: u64,
    /// The passes over the data before that step.
    pub epoch: f64,
    /// This data-parallel rank's micro-batches.
    pub micro_batches: &'a [Batch],
    /// The size of the global batch, by which the loss is divided.
    pub counts: Counts,
}

/// What a stage has at the end.
#[derive(Default)]
pub(crate) struct Outcome {
    /// This rank's contributions to the loss and the other logged values.
    pub terms: Vec<Term>,
    /// `[batch, seq, vocab]`, on the last stage.
    pub logits: Option<Tensor<3>>,
    /// In place of the logits, under [`Wanted::LogProbs`].
    pub log_probs: Option<Vec<f32>>,
    /// The outputs of this stage's parts, by part, under [`Goal::HiddenStates`].
    pub hidden_states: BTreeMap<usize, Tensor<3>>,
    /// This rank's window of each gradient, summed over all ranks, by parameter.
    pub gradients: BTreeMap<usize, Tensor<1>>,
}

impl Request<'_> {
    pub(super) fn is_training(&self) -> bool {
        matches!(self.goal, Goal::Gradients { .. })
    }

    /// The work of `stage`, in order.
    pub(super) fn actions(&self, layout: &Layout, stage: usize) -> Vec<Action> {
        match self.goal {
            Goal::Gradients { schedule, .. } => schedule.actions(stage).to_vec(),
            Goal::Loss | Goal::Logits { .. } | Goal::HiddenStates => {
                forward_actions(layout, stage, self.micro_batches.len())
            }
        }
    }
}
