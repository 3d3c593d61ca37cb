//! Runs one stage's list of actions.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ashloom_core::Batch;
use ashloom_core::engine::{
    Activations, Counts, InputCache, KvCache, Pass, Record, StepInputs, Tape, Term,
};
use burn::Tensor;

use super::builtin::forward_actions;
use super::inbox::{Inbox, Turn};
use super::route::Route;
use super::{Action, Schedule, Work, wire};
use crate::data::{Gatherer, Reducer};
use crate::graphs::Graphs;
use crate::runtime::RankRuntime;
use crate::state::Deferred;
use crate::{Edge, Engine, Error, MicroStep, Result};

/// What the micro-batches are run for.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Gradients(&'a Schedule),
    Loss,
    Logits {
        last_only: bool,
        cache: Option<&'a RefCell<KvCache>>,
    },
}

/// What a part leaves for its backward pass.
enum Saved {
    Tape(Tape),
    /// To run the part again.
    Input(Activations),
}

/// What a stage has at the end.
#[derive(Default)]
pub(crate) struct Outcome {
    pub terms: Vec<Term>,
    pub logits: Option<Tensor<3>>,
    /// By parameter.
    pub gradients: BTreeMap<usize, Tensor<1>>,
}

/// For each chunk and micro-batch, something of each of its parts.
type ByPart<T> = HashMap<(usize, usize), Vec<(usize, T)>>;

pub(crate) struct Executor<'a> {
    engine: &'a Engine,
    runtime: Arc<RankRuntime>,
    goal: Goal<'a>,
    step: u64,
    batches: &'a [Batch],
    counts: Counts,
    gatherer: Gatherer<'a>,
    reducer: Reducer<'a>,
    inbox: Inbox<'a>,
    /// When a simulation ends each action of every stage. Empty unless the transport needs its messages ordered.
    end_times: HashMap<Action, f64>,
    saved: ByPart<Saved>,
    /// With graphs, each chunk's input for each micro-batch.
    inputs: HashMap<(usize, usize), Activations>,
    deferred: ByPart<Vec<Deferred>>,
    outcome: Outcome,
}

impl<'a> Executor<'a> {
    pub(crate) fn run(
        engine: &'a Engine,
        goal: Goal<'a>,
        step: u64,
        batches: &'a [Batch],
        counts: Counts,
    ) -> Result<Outcome> {
        let Engine { plan, mesh, .. } = engine;
        let actions_of = |stage| match goal {
            Goal::Gradients(schedule) => schedule.actions(stage).to_vec(),
            _ => forward_actions(&plan.layout, stage, batches.len()),
        };
        let actions = actions_of(plan.at.stage);
        let mut end_times = HashMap::new();
        let mut expected = Vec::new();
        if plan.layout.pp > 1 && mesh.pipeline.transport().needs_ordered_messages() {
            end_times = Schedule::end_times(
                (0..plan.layout.pp).map(actions_of).collect(),
                plan.stages.chunk_count(),
            )?;
            for incoming in actions
                .iter()
                .filter_map(|&action| Route::of(plan, action).incoming)
            {
                let time = end_times[&incoming.sent_by] as u64;
                expected.push((
                    Turn {
                        time,
                        sender: incoming.stage,
                    },
                    incoming.tag,
                ));
            }
        }
        let mut executor = Self {
            engine,
            runtime: Arc::new(engine.runtime()),
            goal,
            step,
            batches,
            counts,
            gatherer: Gatherer::new(plan, &mesh.shards, &engine.weights),
            reducer: Reducer::new(plan, mesh, &engine.gradients, batches.len()),
            inbox: Inbox::new(&mesh.pipeline, expected),
            end_times,
            saved: HashMap::new(),
            inputs: HashMap::new(),
            deferred: HashMap::new(),
            outcome: Outcome::default(),
        };
        let mut done = HashMap::new();
        for (at, &action) in actions.iter().enumerate() {
            // A whole backward pass and its first half count as one kind.
            let kind = if action.work == Work::BackwardInput {
                Work::Backward
            } else {
                action.work
            };
            let earlier = done.entry((kind, action.chunk)).or_default();
            executor.perform(
                action,
                *earlier,
                actions.get(at + 1)
                    == Some(&Action {
                        work: Work::Backward,
                        ..action
                    }),
            )?;
            *earlier += 1;
        }
        Ok(Outcome {
            gradients: executor.reducer.finish()?,
            ..executor.outcome
        })
    }

    /// `earlier` is how many micro-batches the chunk has had this work for.
    fn perform(&mut self, action: Action, earlier: usize, backward_follows: bool) -> Result<()> {
        let engine = self.engine;
        let Action {
            work,
            chunk,
            micro_batch,
        } = action;
        let Route { incoming, outgoing } = Route::of(&engine.plan, action);
        let input = match incoming {
            Some(incoming) => wire::decode(
                self.inbox.receive(incoming.stage, incoming.tag)?,
                engine.model(),
            )?,
            None => Activations::default(),
        };
        self.notify(action, earlier, Edge::Begin, &input.tensors)?;
        let output = match work {
            _ if let (Some(graphs), true) = (&engine.graphs, self.is_training()) => {
                self.replay(graphs, action, input)?
            }
            Work::Forward => self.forward(action, input, backward_follows)?,
            Work::Backward | Work::BackwardInput => Activations {
                tensors: self.backward(action, input.tensors)?,
                carried: Vec::new(),
            },
            Work::BackwardWeights => self
                .weight_gradients(chunk, micro_batch)
                .map(|()| Activations::default())?,
        };
        self.notify(action, earlier, Edge::End, &output.tensors)?;
        let Some(outgoing) = outgoing else {
            return Ok(());
        };
        if let Some(&time) = self.end_times.get(&outgoing.sent_by) {
            self.inbox.catch_up_to(Turn {
                time: time as u64,
                sender: engine.plan.at.stage,
            })?;
        }
        engine
            .mesh
            .pipeline
            .send(outgoing.stage, outgoing.tag, wire::encode(output)?)
    }

    fn replay(
        &mut self,
        graphs: &Graphs,
        Action {
            work,
            chunk,
            micro_batch,
        }: Action,
        given: Activations,
    ) -> Result<Activations> {
        let (engine, inputs) = (self.engine, self.inputs(micro_batch));
        let mut trained = engine
            .plan
            .stages
            .parts_of(chunk)
            .filter(|&part| engine.plan.record_of(part) != Record::Nothing);
        if work == Work::Forward {
            engine
                .plan
                .stages
                .parts_of(chunk)
                .try_for_each(|part| self.gatherer.with(part, None, || Ok(())))?;
            self.inputs.extend(
                trained
                    .next()
                    .map(|_| ((chunk, micro_batch), given.clone())),
            );
            let results = graphs.run(engine, chunk, inputs, given, None)?;
            self.outcome.terms.extend(results.terms);
            return Ok(results.output);
        }
        let Some(input) = self.inputs.remove(&(chunk, micro_batch)) else {
            return Ok(Activations::default());
        };
        let results = graphs.run(engine, chunk, inputs, input, Some(given.tensors))?;
        trained
            .rev()
            .try_for_each(|part| self.reducer.part_done(part))
            .map(|()| results.output)
    }

    fn forward(
        &mut self,
        Action {
            chunk, micro_batch, ..
        }: Action,
        mut x: Activations,
        backward_follows: bool,
    ) -> Result<Activations> {
        let input_cache = InputCache::default();
        let pass = Pass {
            backward_follows,
            ..self.pass(micro_batch, &input_cache)
        };
        let (parts, head) = (
            self.engine.plan.stages.parts_of(chunk),
            self.engine.model().block_count() + 1,
        );
        let mut saved = Vec::new();
        for part in parts.clone() {
            if let (Goal::Logits { last_only, .. }, true) = (self.goal, part == head) {
                self.outcome.logits = Some(
                    self.gatherer
                        .with(part, None, || Ok(pass.logits(x, last_only)?))?,
                );
                return Ok(Activations::default());
            }
            let mut record = self.record(part);
            if record != Record::Nothing
                && self.engine.layout().recompute
                && (1..head).contains(&part)
            {
                saved.push((part, Saved::Input(x.clone())));
                record = Record::Nothing;
            }
            let next = Some(part + 1).filter(|next| parts.contains(next));
            let step = self
                .gatherer
                .with(part, next, || Ok(pass.forward(part, x, record)?))?;
            saved.extend(step.tape.map(|tape| (part, Saved::Tape(tape))));
            self.outcome.terms.extend(step.terms);
            x = step.output;
        }
        self.saved.insert((chunk, micro_batch), saved);
        Ok(x)
    }

    fn backward(
        &mut self,
        Action {
            work,
            chunk,
            micro_batch,
        }: Action,
        mut gradients: Vec<Tensor<3>>,
    ) -> Result<Vec<Tensor<3>>> {
        let input_cache = InputCache::default();
        let pass = Pass {
            probing: false,
            ..self.pass(micro_batch, &input_cache)
        };
        let mut saved = self.saved.remove(&(chunk, micro_batch)).unwrap_or_default();
        while let Some((part, kept)) = saved.pop() {
            let record = self.record(part);
            let run = || {
                let tape = match kept {
                    Saved::Tape(tape) => Some(tape),
                    Saved::Input(input) => pass.forward(part, input, record)?.tape,
                };
                Ok(tape
                    .ok_or_else(|| Error::Misuse("a part recorded nothing".into()))?
                    .backward(gradients)?)
            };
            let next = saved.last().map(|(part, _)| *part);
            if work == Work::Backward {
                gradients = self.gatherer.with(part, next, run)?;
                self.reducer.part_done(part)?;
            } else {
                let (result, jobs) = self
                    .engine
                    .gradients
                    .deferring(|| self.gatherer.with(part, next, run));
                self.deferred
                    .entry((chunk, micro_batch))
                    .or_default()
                    .push((part, jobs));
                gradients = result?;
            }
        }
        Ok(gradients)
    }

    fn weight_gradients(&mut self, chunk: usize, micro_batch: usize) -> Result<()> {
        for (part, jobs) in self
            .deferred
            .remove(&(chunk, micro_batch))
            .unwrap_or_default()
        {
            for job in jobs {
                self.engine.gradients.accumulate(job)?;
            }
            self.reducer.part_done(part)?;
        }
        Ok(())
    }

    fn is_training(&self) -> bool {
        matches!(self.goal, Goal::Gradients(_))
    }

    fn record(&self, part: usize) -> Record {
        if self.is_training() {
            self.engine.plan.record_of(part)
        } else {
            Record::Nothing
        }
    }

    fn inputs(&self, micro_batch: usize) -> StepInputs<'a> {
        StepInputs {
            batch: &self.batches[micro_batch],
            counts: self.counts,
            seed: self.engine.plan.seed,
            step: self.step,
        }
    }

    fn pass<'b>(&self, micro_batch: usize, input_cache: &'b InputCache) -> Pass<'b>
    where
        'a: 'b,
    {
        let engine = self.engine;
        Pass {
            training: self.is_training(),
            sequence_parallel: engine.layout().sequence_parallel
                && !matches!(self.goal, Goal::Logits { .. }),
            // Again and again, since a mistake behind a gate that starts at zero shows only later.
            probing: self.is_training() && micro_batch == 0 && engine.steps_run.is_power_of_two(),
            cache: if let Goal::Logits { cache, .. } = self.goal {
                cache
            } else {
                None
            },
            ..Pass::new(
                engine.model(),
                self.runtime.clone(),
                engine.kernels.clone(),
                self.inputs(micro_batch),
                input_cache,
            )
        }
    }

    fn notify(
        &self,
        Action {
            work,
            chunk,
            micro_batch,
        }: Action,
        earlier: usize,
        edge: Edge,
        tensors: &[Tensor<3>],
    ) -> Result<()> {
        self.engine.hooks.micro_step(&MicroStep {
            rank: self.engine.rank(),
            step: self.step,
            work,
            edge,
            micro_batch,
            chunk,
            stage: self.engine.plan.at.stage,
            training: self.is_training(),
            is_first: earlier == 0,
            is_last: earlier + 1 == self.batches.len(),
            batch: &self.batches[micro_batch],
            tensors,
        })
    }
}
