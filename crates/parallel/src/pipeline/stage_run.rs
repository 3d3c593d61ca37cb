//! One stage's way through its list of actions, for one batch.
//!
//! Each action receives its input from a neighbouring stage, does its work, and sends its output on.
//! What a forward pass saves waits here until the backward pass of the same chunk and micro-batch.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};

use ashloom_core::Logits;
use ashloom_core::engine::{Activations, InputCache, Pass, Record, StepInputs};
use burn::Tensor;

use super::around::{DeferredPart, Gather, GatherAndDefer, GatherAndReduce};
use super::frozen::{FrozenRun, FrozenRunner};
use super::inbox::Inbox;
use super::request::{Goal, Outcome, Request, Wanted};
use super::route::Route;
use super::wire::{self, Parcel};
use crate::data_parallel::{Gatherer, Reducer};
use crate::error::Result;
use crate::graphs::{GraphCall, Graphs};
use crate::hooks::{Edge, Hooks, MicroStep, phase};
use crate::lock::lock;
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::runner::{AroundParts, PartRunner, SavedForBackward};
use crate::schedule::{Action, Work};

/// A chunk and a micro-batch.
type Slot = (usize, usize);

fn slot_of(action: Action) -> Slot {
    (action.chunk, action.micro_batch)
}

pub(super) struct StageRun<'a> {
    plan: &'a Plan,
    runner: &'a PartRunner,
    frozen: Option<FrozenRun<'a>>,
    /// What the frozen model has just given, for the head of the same action.
    frozen_logits: Option<Logits>,
    mesh: &'a Mesh,
    hooks: &'a Hooks,
    graphs: Option<&'a mut Graphs>,
    request: Request<'a>,
    gather: Gather,
    reducer: Arc<Mutex<Reducer>>,
    inbox: Inbox<'a>,
    saved: HashMap<Slot, SavedForBackward>,
    /// A graph saves nothing, so with graphs a chunk's input is kept, to run forward again.
    graph_inputs: HashMap<Slot, Activations>,
    deferred: HashMap<Slot, Vec<DeferredPart>>,
    /// For each kind of work and chunk, how many micro-batches have had it. Hooks are told.
    finished: HashMap<(Work, usize), usize>,
    outcome: Outcome,
}

impl<'a> StageRun<'a> {
    pub(super) fn new(
        runner: &'a PartRunner,
        frozen: Option<&'a FrozenRunner>,
        mesh: &'a Arc<Mesh>,
        hooks: &'a Hooks,
        graphs: Option<&'a mut Graphs>,
        request: Request<'a>,
    ) -> Result<Self> {
        let runtime = &*runner.runtime;
        let plan = &runtime.plan;
        let gatherer = Gatherer::new(plan.clone(), mesh.clone(), runtime.weights.clone());
        let reducer = Reducer::new(runtime, &runner.kernels, mesh, request.micro_batches.len());
        let has_loss = matches!(request.goal, Goal::Gradients { .. } | Goal::Loss);
        Ok(Self {
            plan,
            runner,
            frozen: frozen
                .filter(|_| has_loss)
                .map(|frozen| FrozenRun::new(frozen, mesh)),
            frozen_logits: None,
            mesh,
            hooks,
            graphs,
            request,
            gather: Gather(Arc::new(Mutex::new(gatherer))),
            reducer: Arc::new(Mutex::new(reducer)),
            inbox: Inbox::new(plan, &mesh.pipeline, &request)?,
            saved: HashMap::new(),
            graph_inputs: HashMap::new(),
            deferred: HashMap::new(),
            finished: HashMap::new(),
            outcome: Outcome::default(),
        })
    }

    pub(super) fn run(mut self) -> Result<Outcome> {
        let actions = self.request.actions(&self.plan.layout, self.plan.at.stage);
        for (index, &action) in actions.iter().enumerate() {
            let own_backward = Action::new(Work::Backward, action.chunk, action.micro_batch);
            let backward_follows = actions.get(index + 1) == Some(&own_backward);
            self.perform(action, backward_follows)?;
        }

        if self.request.is_training() {
            self.outcome.gradients =
                phase!(self.hooks, "reduce_gradients", lock(&self.reducer).finish())?;
        }
        Ok(self.outcome)
    }

    fn perform(&mut self, action: Action, backward_follows: bool) -> Result<()> {
        let route = Route::of(self.plan, action);
        let mut input = Parcel::default();
        if let Some(incoming) = route.incoming {
            let message = self.inbox.receive(incoming)?;
            let model = &*self.plan.model;
            let frozen_model = self.frozen.as_ref().map_or(model, FrozenRun::model);
            input = wire::decode(message, model, frozen_model)?;
        }

        self.notify_hooks(action, Edge::Begin, &input.trained.tensors)?;
        let frozen = self.compute_frozen(action, input.frozen)?;
        let trained = self.compute(action, input.trained, backward_follows)?;
        self.notify_hooks(action, Edge::End, &trained.tensors)?;
        *self.finished.entry(kind_and_chunk(action)).or_default() += 1;

        if let Some(outgoing) = route.outgoing {
            self.inbox.catch_up_before(outgoing)?;
            let message = wire::encode(Parcel { trained, frozen })?;
            self.mesh
                .pipeline
                .send(outgoing.stage, outgoing.tag, message)?;
        }
        Ok(())
    }

    fn compute_frozen(&mut self, action: Action, input: Activations) -> Result<Activations> {
        let Some(frozen) = self
            .frozen
            .as_ref()
            .filter(|_| action.work == Work::Forward)
        else {
            return Ok(Activations::default());
        };
        let output = frozen.forward(action.chunk, self.step_inputs(action.micro_batch), input)?;
        self.outcome.terms.extend(output.checks);
        self.frozen_logits = output.logits;
        Ok(output.activations)
    }

    /// Activations go in and out of a forward pass, and their gradients in and out of a backward one.
    fn compute(
        &mut self,
        action: Action,
        input: Activations,
        backward_follows: bool,
    ) -> Result<Activations> {
        let Action {
            work,
            chunk,
            micro_batch,
        } = action;
        let _span = tracing::debug_span!("micro_step", %work, chunk, micro_batch).entered();

        if let Some(graphs) = self.graphs.take() {
            let output = match work {
                Work::Forward => self.replay_forward(graphs, action, input),
                _ => self.replay_backward(graphs, action, input.tensors),
            };
            self.graphs = Some(graphs);
            return output;
        }

        match work {
            Work::Forward => self.forward(action, input, backward_follows),
            Work::Backward | Work::BackwardInput => {
                let grad_input = self.backward(action, input.tensors)?;
                Ok(Activations {
                    tensors: grad_input,
                    carried: Vec::new(),
                })
            }
            Work::BackwardWeights => {
                self.backward_weights(action)?;
                Ok(Activations::default())
            }
        }
    }

    fn forward(
        &mut self,
        action: Action,
        input: Activations,
        backward_follows: bool,
    ) -> Result<Activations> {
        let input_cache = InputCache::default();
        let mut pass = self.pass(action.micro_batch, &input_cache);
        pass.backward_follows = backward_follows;
        pass.is_exact = self.plan.is_exact;
        pass.frozen_logits = self.frozen_logits.take();
        // The model's claims are probed again and again, since a mistake behind a gate that starts
        // at zero shows only later.
        if let Goal::Gradients { steps_begun, .. } = self.request.goal {
            pass.probing = action.micro_batch == 0 && steps_begun.is_power_of_two();
            // This one costs several passes, so it comes only at steps 1, 64, 4,096 and so on.
            pass.probing_batch = pass.probing && steps_begun.ilog2().is_multiple_of(6);
        }

        let parts = self.plan.stages.parts_of(action.chunk);
        let head = self.plan.head();
        if let Goal::Logits { wanted, .. } = self.request.goal
            && parts.contains(&head)
        {
            // The head gives its logits in place of the loss.
            let before_head = parts.start..head;
            let forward = self
                .runner
                .forward(&pass, before_head, input, false, &self.gather)?;
            self.outcome.terms.extend(forward.terms);
            self.gather.before(head, None)?;
            pass.probe(&self.plan.model, head, &forward.output)?;
            let model = &self.plan.model;
            if let Wanted::LogProbs(guesses) = wanted {
                self.outcome.log_probs = Some(pass.log_probs(model, forward.output, guesses)?);
            } else {
                let last_only = matches!(wanted, Wanted::LastPosition);
                self.outcome.logits = Some(pass.logits(model, forward.output, last_only)?);
            }
            self.gather.after(head)?;
            return Ok(Activations::default());
        }

        if let Goal::HiddenStates = self.request.goal {
            let mut x = input;
            for part in parts.start..parts.end.min(head) {
                let forward = self
                    .runner
                    .forward(&pass, part..part + 1, x, false, &self.gather)?;
                self.outcome.terms.extend(forward.terms);
                x = forward.output;
                self.outcome
                    .hidden_states
                    .insert(part, x.tensors[0].clone());
            }
            return Ok(if parts.contains(&head) {
                Activations::default()
            } else {
                x
            });
        }

        let needs_backward = self.request.is_training();
        let forward = self
            .runner
            .forward(&pass, parts, input, needs_backward, &self.gather)?;
        self.outcome.terms.extend(forward.terms);
        self.saved.insert(slot_of(action), forward.saved);
        Ok(forward.output)
    }

    fn backward(&mut self, action: Action, grad_output: Vec<Tensor<3>>) -> Result<Vec<Tensor<3>>> {
        let input_cache = InputCache::default();
        let pass = self.pass(action.micro_batch, &input_cache);
        let saved = self.saved.remove(&slot_of(action)).unwrap_or_default();

        let gather = self.gather.clone();
        if action.work == Work::Backward {
            let around = GatherAndReduce {
                gather,
                reducer: self.reducer.clone(),
            };
            return self.runner.backward(&pass, saved, grad_output, &around);
        }

        let gradients = self.runner.runtime.gradients.clone();
        let around = GatherAndDefer {
            gather,
            gradients,
            deferred: Arc::default(),
        };
        let grad_input = self.runner.backward(&pass, saved, grad_output, &around)?;
        let deferred = mem::take(&mut *lock(&around.deferred));
        self.deferred.insert(slot_of(action), deferred);
        Ok(grad_input)
    }

    /// Computes the weight gradients that the first half of a split backward pass put off.
    fn backward_weights(&mut self, action: Action) -> Result<()> {
        let deferred = self.deferred.remove(&slot_of(action)).unwrap_or_default();
        for DeferredPart {
            part,
            contributions,
        } in deferred
        {
            for contribution in contributions {
                self.runner.runtime.gradients.accumulate(contribution)?;
            }
            lock(&self.reducer).part_done(part)?;
        }
        Ok(())
    }

    fn replay_forward(
        &mut self,
        graphs: &mut Graphs,
        action: Action,
        input: Activations,
    ) -> Result<Activations> {
        // Graphs rule out ZeRO 3, so the weights stay once they are gathered.
        for part in self.plan.stages.parts_of(action.chunk) {
            self.gather.before(part, None)?;
            self.gather.after(part)?;
        }
        if self.plan.needs_gradient(action.chunk) {
            self.graph_inputs.insert(slot_of(action), input.clone());
        }

        let results = graphs.run(self.runner, self.graph_call(action, input, None))?;
        self.outcome.terms.extend(results.terms);
        Ok(results.output)
    }

    fn replay_backward(
        &mut self,
        graphs: &mut Graphs,
        action: Action,
        grad_output: Vec<Tensor<3>>,
    ) -> Result<Activations> {
        let Some(input) = self.graph_inputs.remove(&slot_of(action)) else {
            // Nothing in this chunk or before it is trained.
            return Ok(Activations::default());
        };
        let call = self.graph_call(action, input, Some(grad_output));
        let results = graphs.run(self.runner, call)?;

        for part in self.plan.stages.parts_of(action.chunk).rev() {
            if self.plan.record_of(part) != Record::Nothing {
                lock(&self.reducer).part_done(part)?;
            }
        }
        Ok(results.output)
    }

    fn graph_call(
        &self,
        action: Action,
        input: Activations,
        grad_output: Option<Vec<Tensor<3>>>,
    ) -> GraphCall<'a> {
        GraphCall {
            chunk: action.chunk,
            step_inputs: self.step_inputs(action.micro_batch),
            input,
            grad_output,
        }
    }

    fn step_inputs(&self, micro_batch: usize) -> StepInputs<'a> {
        StepInputs {
            batch: &self.request.micro_batches[micro_batch],
            counts: self.request.counts,
            seed: self.plan.seed,
            step: self.request.step,
            epoch: self.request.epoch,
        }
    }

    fn pass<'b>(&self, micro_batch: usize, input_cache: &'b InputCache) -> Pass<'b>
    where
        'a: 'b,
    {
        let mut pass = self.runner.pass(self.step_inputs(micro_batch), input_cache);
        pass.training = self.request.is_training() && self.runner.allows_dropout();
        match self.request.goal {
            // Logits are wanted for texts of any length, which the ranks could not always divide.
            Goal::Logits { cache, .. } => pass.cache = cache,
            Goal::HiddenStates => {}
            _ => {
                pass.sequence_parallel = self.plan.layout.sequence_parallel;
                pass.context_parallel = self.plan.layout.cp > 1;
            }
        }
        pass
    }

    fn notify_hooks(&self, action: Action, edge: Edge, tensors: &[Tensor<3>]) -> Result<()> {
        let micro_batches = self.request.micro_batches;
        let earlier = self
            .finished
            .get(&kind_and_chunk(action))
            .copied()
            .unwrap_or(0);
        self.hooks.micro_step(&MicroStep {
            rank: self.hooks.rank,
            step: self.request.step,
            work: action.work,
            edge,
            micro_batch: action.micro_batch,
            chunk: action.chunk,
            stage: self.plan.at.stage,
            training: self.request.is_training(),
            is_first: earlier == 0,
            is_last: earlier + 1 == micro_batches.len(),
            batch: &micro_batches[action.micro_batch],
            tensors,
        })
    }
}

/// A whole backward pass and its first half count as one kind of work.
fn kind_and_chunk(action: Action) -> (Work, usize) {
    (action.as_sender().work, action.chunk)
}
