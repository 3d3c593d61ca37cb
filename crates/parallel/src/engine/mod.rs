//! One rank's share of a model, and the steps that all ranks take together.

mod builder;
mod generation;
mod losses;
mod update;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ashloom_core::engine::{Arithmetic, Counts, Record, Runtime};
use ashloom_core::{Batch, Model, Sample};
pub use builder::{EngineBuilder, Training};
use burn::Tensor;
use burn::tensor::Device;
pub use generation::Generation;
pub use losses::Losses;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::Saving;
use crate::graphs::Graphs;
use crate::hooks::Hooks;
use crate::mesh::Mesh;
use crate::pipeline::{Executor, Goal, Stages};
use crate::runtime::RankRuntime;
use crate::{Error, Layout, Result, Schedule, Shard};

/// One rank's share of a model: its weights, gradients and optimizer state.
///
/// Methods that compute are collective. Every rank must call them in the same order, and they give every rank the same
/// numbers.
pub struct Engine {
    pub(crate) model: Arc<Model>,
    pub(crate) layout: Layout,
    pub(crate) seed: u64,
    pub(crate) arithmetic: Arithmetic,
    pub(crate) device_name: String,
    pub(crate) graphs: Option<Graphs>,
    pub(crate) stages: Stages,
    pub(crate) mesh: Mesh,
    pub(crate) hooks: Hooks,
    pub(crate) runtime: Arc<RankRuntime>,
    /// By parameter; only those of this rank's stage.
    pub(crate) shards: BTreeMap<usize, Shard>,
    /// For each of the model's parameters, how it trains, and how many updates its optimizer has made.
    pub(crate) training: Vec<Option<Training>>,
    pub(crate) updates: Vec<u64>,
    pub(crate) first_trainable_part: usize,
    pub(crate) saving: Option<Saving>,
    /// Calls of `forward_backward` so far.
    pub(crate) steps_run: u64,
    pub(crate) custom_schedule: Option<Schedule>,
}

impl Engine {
    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The layout.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// This rank's global number.
    pub fn rank(&self) -> usize {
        self.mesh.world.rank()
    }

    /// Where this rank's tensors are.
    pub fn device(&self) -> Device {
        self.runtime.device()
    }

    /// That device, in words.
    pub fn device_name(&self) -> &str {
        &self.device_name
    }

    /// Shows other processes that this rank is at work. Call it now and then in work of your own that they wait for,
    /// if that may outlast the [deadline](crate::Job::set_deadline).
    pub fn note_progress(&self) {
        self.mesh.world.transport().note_progress();
    }

    /// What this rank keeps of each parameter on its stage.
    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.values()
    }

    /// This rank's micro-batches of a global batch of `batch` sequences; `sample` gives the one at a row.
    pub fn micro_batches<E: From<Error>>(
        &self,
        batch: usize,
        micro_batch: usize,
        mut sample: impl FnMut(usize) -> Result<Sample, E>,
    ) -> Result<Vec<Batch>, E> {
        let size = self.layout.micro_batch_size(batch, self.layout.tp, Some(micro_batch))?;
        let rows = self.rows(batch);
        let micro_batch = |first| {
            let samples = (first..first + size).map(&mut sample).collect::<Result<_, E>>()?;
            Ok(Batch::new(samples, first).map_err(Error::from)?)
        };
        rows.step_by(size).map(micro_batch).collect()
    }

    /// The rows of a global batch that this rank reads.
    pub fn rows(&self, batch: usize) -> Range<usize> {
        ashloom_store::balanced(batch, self.layout.dp, self.mesh.at.dp)
    }

    /// Computes the gradient of the global batch's loss, replacing any earlier one. `step` keys the dropout masks.
    pub fn forward_backward(&mut self, step: u64, micro_batches: &[Batch]) -> Result<Losses> {
        let counts = self.count(micro_batches)?;
        let schedule = match &self.custom_schedule {
            Some(custom) if custom.micro_batches() == micro_batches.len() => custom.clone(),
            Some(custom) => {
                let (planned, given) = (custom.micro_batches(), micro_batches.len());
                return Err(Error::Layout(format!(
                    "the schedule is for {planned} micro-batches, but a step has {given}"
                )));
            }
            None => Schedule::of(&self.layout, micro_batches.len())?,
        };
        self.shards.values_mut().for_each(|shard| shard.gradient = None);
        self.steps_run += 1;
        let mut outcome = Executor::run(self, Goal::Gradients(&schedule), step, micro_batches, counts)?;
        for (param, shard) in &mut self.shards {
            shard.gradient = outcome.gradients.remove(param);
        }
        Losses::total(&self.mesh.world, outcome.terms, counts)
    }

    /// The loss of a global batch, without dropout or gradients.
    pub fn evaluate(&self, step: u64, micro_batches: &[Batch]) -> Result<Losses> {
        let counts = self.count(micro_batches)?;
        Losses::total(&self.mesh.world, Executor::run(self, Goal::Loss, step, micro_batches, counts)?.terms, counts)
    }

    /// The whole logits of this rank's `batch`, `[batch, seq, vocab]`; `None` on all stages but the last.
    pub fn logits(&self, batch: &Batch) -> Result<Option<Tensor<3>>> {
        batch.check(&self.model)?;
        let goal = Goal::Logits { last_only: false, cache: None };
        Ok(Executor::run(self, goal, 0, std::slice::from_ref(batch), Counts::default())?.logits)
    }

    /// Every rank's small `value`, in rank order; also a barrier. All ranks must name the same `operation`.
    ///
    /// Values travel as JSON, so send a float that may not be finite as its bits.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, operation: &str, value: T) -> Result<Vec<T>> {
        self.mesh.world.exchange(operation, value)
    }

    /// What the backward pass of `part` must give.
    pub(crate) fn record_of(&self, part: usize) -> Record {
        match part.cmp(&self.first_trainable_part) {
            std::cmp::Ordering::Less => Record::Nothing,
            std::cmp::Ordering::Equal => Record::Params,
            std::cmp::Ordering::Greater => Record::ParamsAndInput,
        }
    }

    pub(crate) fn shards_gradients(&self) -> bool {
        self.layout.zero >= 2 && self.mesh.shards.size() > 1
    }

    /// Checks this rank's micro-batches, and measures the global batch, whose size every gradient is divided by.
    fn count(&self, micro_batches: &[Batch]) -> Result<Counts> {
        let mut own = Counts::default();
        for batch in micro_batches {
            batch.check(&self.model)?;
            self.layout.check_seq_len(batch.seq_len())?;
            own.sequences += batch.rows().len() as u64;
            own.tokens += (batch.rows().len() * batch.seq_len()) as u64;
            own.targets += batch.target_count() as u64;
        }
        // Naming the number makes ranks that differ in it fail here, not in the middle of a reduction.
        let all = self.mesh.data.exchange(&format!("a batch of {} micro-batches", micro_batches.len()), own)?;
        Ok(all.into_iter().fold(Counts::default(), |sum, counts| Counts {
            tokens: sum.tokens + counts.tokens,
            targets: sum.targets + counts.targets,
            sequences: sum.sequences + counts.sequences,
        }))
    }
}
