//! Runs batches through this rank's stage, and keeps what lasts from one batch to the next.

use std::sync::Arc;

use ashloom_core::Batch;
use ashloom_core::engine::Counts;

use super::frozen::FrozenRunner;
use super::request::{Goal, Outcome, Request};
use super::stage_run::StageRun;
use crate::error::{Error, Result};
use crate::graphs::Graphs;
use crate::hooks::Hooks;
use crate::mesh::Mesh;
use crate::runner::PartRunner;
use crate::schedule::Schedule;

/// Whether a training step counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Run {
    Real,
    /// It is run only for comparison, with no probes and no hooks around its passes.
    Rehearsal,
}

pub(crate) struct Executor {
    runner: PartRunner,
    frozen: Option<FrozenRunner>,
    hooks: Hooks,
    /// With graphs, training replays captured work in place of running the model's code.
    graphs: Option<Graphs>,
    custom_schedule: Option<Schedule>,
    steps_begun: u64,
}

impl Executor {
    pub(crate) fn new(
        runner: PartRunner,
        frozen: Option<FrozenRunner>,
        hooks: Hooks,
        graphs: Option<Graphs>,
        custom_schedule: Option<Schedule>,
    ) -> Self {
        Self {
            runner,
            frozen,
            hooks,
            graphs,
            custom_schedule,
            steps_begun: 0,
        }
    }

    pub(crate) fn steps_begun(&self) -> u64 {
        self.steps_begun
    }

    pub(crate) fn has_objective(&self) -> bool {
        self.runner.objective.is_some()
    }

    /// Runs the forward and backward passes of one training step.
    pub(crate) fn forward_backward(
        &mut self,
        mesh: &Arc<Mesh>,
        step: u64,
        epoch: f64,
        micro_batches: &[Batch],
        counts: Counts,
        run: Run,
    ) -> Result<Outcome> {
        let schedule = self.schedule(micro_batches.len())?;
        let (hooks, steps_begun) = match run {
            Run::Real => {
                self.steps_begun += 1;
                (self.hooks.clone(), self.steps_begun)
            }
            Run::Rehearsal => (Hooks::none(self.hooks.rank), 0),
        };
        if let Some(graphs) = &mut self.graphs {
            graphs.begin_step();
        }
        let goal = Goal::Gradients {
            schedule: &schedule,
            steps_begun,
        };
        let request = Request {
            goal,
            step,
            epoch,
            micro_batches,
            counts,
        };
        StageRun::new(
            &self.runner,
            self.frozen.as_ref(),
            mesh,
            &hooks,
            self.graphs.as_mut(),
            request,
        )?
        .run()
    }

    /// Runs forward passes alone, for the loss or the logits.
    pub(crate) fn forward(&self, mesh: &Arc<Mesh>, request: Request) -> Result<Outcome> {
        StageRun::new(
            &self.runner,
            self.frozen.as_ref(),
            mesh,
            &self.hooks,
            None,
            request,
        )?
        .run()
    }

    fn schedule(&self, micro_batches: usize) -> Result<Schedule> {
        let Some(custom) = &self.custom_schedule else {
            return Schedule::of(&self.runner.runtime.plan.layout, micro_batches);
        };
        let planned = custom.micro_batches();
        if planned != micro_batches {
            let reason = if self.runner.runtime.plan.is_exact {
                ", since in an exact run each sequence is one"
            } else {
                ""
            };
            return Err(Error::Layout(format!(
                "the schedule is for {planned} micro-batches, but a step has {micro_batches}{reason}"
            )));
        }
        Ok(custom.clone())
    }
}
