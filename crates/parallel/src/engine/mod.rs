//! One rank's share of a model, and the steps that all ranks take together.

mod builder;
mod generation;
mod losses;
mod profile;
mod update;
mod whole;

use std::ops::Range;
use std::sync::Arc;

use ashloom_core::engine::{Counts, Term};
use ashloom_core::kernels::{FastPath, Kernels};
use ashloom_core::{Batch, Model, Sample, host};
pub use builder::EngineBuilder;
use burn::Tensor;
use burn::tensor::Device;
pub use generation::Generation;
pub use losses::Losses;
pub use profile::{DeviceProfile, KernelTime};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::Saving;
use crate::graphs::Graphs;
use crate::hooks::Hooks;
use crate::mesh::Mesh;
use crate::pipeline::{Executor, Goal};
use crate::plan::Plan;
use crate::runtime::RankRuntime;
use crate::state::{GradientStore, OptimizerState, WeightStore};
use crate::{Error, Layout, Result, Schedule, Shard};

/// One rank's share of a model: its weights, gradients and optimizer state.
///
/// Methods that compute are collective. Every rank must call them in the same order, and they give every rank the same
/// numbers.
pub struct Engine {
    pub(crate) plan: Arc<Plan>,
    pub(crate) mesh: Mesh,
    pub(crate) weights: Arc<WeightStore>,
    pub(crate) gradients: Arc<GradientStore>,
    pub(crate) optimizer: Arc<OptimizerState>,
    /// A view of those three for each parameter on this rank's stage.
    shards: Vec<Shard>,
    pub(crate) kernels: Arc<dyn Kernels>,
    fast_paths: Vec<FastPath>,
    warnings: Vec<String>,
    device_name: String,
    pub(crate) graphs: Option<Graphs>,
    pub(crate) hooks: Hooks,
    pub(crate) saving: Option<Saving>,
    /// Calls of `forward_backward` so far.
    pub(crate) steps_run: u64,
    pub(crate) custom_schedule: Option<Schedule>,
}

impl Engine {
    /// The model.
    pub fn model(&self) -> &Model {
        &self.plan.model
    }

    /// The layout.
    pub fn layout(&self) -> &Layout {
        &self.plan.layout
    }

    /// This rank's global number.
    pub fn rank(&self) -> usize {
        self.mesh.world.rank()
    }

    /// Where this rank's tensors are.
    pub fn device(&self) -> Device {
        self.mesh.world.device().clone()
    }

    /// That device, in words.
    pub fn device_name(&self) -> &str {
        &self.device_name
    }

    /// The fast GPU paths in use. There are none on the CPU.
    pub fn fast_paths(&self) -> &[FastPath] {
        &self.fast_paths
    }

    /// For each fast path that failed its self-test, what went wrong. These were written to standard error already.
    #[doc(hidden)]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Shows other processes that this rank is at work. Call it now and then in work of your own that they wait for,
    /// if that may outlast the [deadline](crate::Job::set_deadline).
    pub fn note_progress(&self) {
        self.mesh.world.transport().note_progress();
    }

    /// What this rank keeps of each parameter on its stage.
    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter()
    }

    /// This rank's micro-batches of a global batch of `batch` sequences; `sample` gives the one at a row.
    pub fn micro_batches<E: From<Error>>(
        &self,
        batch: usize,
        micro_batch: usize,
        mut sample: impl FnMut(usize) -> Result<Sample, E>,
    ) -> Result<Vec<Batch>, E> {
        let size =
            self.plan
                .layout
                .micro_batch_size(batch, self.plan.layout.tp, Some(micro_batch))?;
        let rows = self.rows(batch);
        let micro_batch = |first| {
            let samples = (first..first + size)
                .map(&mut sample)
                .collect::<Result<_, E>>()?;
            Ok(Batch::new(samples, first).map_err(Error::from)?)
        };
        rows.step_by(size).map(micro_batch).collect()
    }

    /// The rows of a global batch that this rank reads.
    pub fn rows(&self, batch: usize) -> Range<usize> {
        ashloom_store::balanced(batch, self.plan.layout.dp, self.plan.at.dp)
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
            None => Schedule::of(&self.plan.layout, micro_batches.len())?,
        };
        self.gradients.clear();
        self.steps_run += 1;
        let outcome = Executor::run(
            self,
            Goal::Gradients(&schedule),
            step,
            micro_batches,
            counts,
        )?;

        // Each read makes a GPU run dry, so what `gradient_norm` will need is read together with the losses.
        let is_on_gpu = !host::is_cpu(&self.device());
        let squares = is_on_gpu
            .then(|| self.squares_of(&outcome.gradients))
            .transpose()?;
        let summary = self.read_summary(
            &outcome.terms,
            squares.as_ref().and_then(|squares| squares.unread()),
        )?;
        let (sums, partial_squares) = summary.split_at(outcome.terms.len());
        let losses = Losses::total(&self.mesh.world, outcome.terms, sums, counts)?;
        self.gradients.set_reduced(
            outcome.gradients,
            squares.map(|squares| squares.finish(partial_squares)),
        );
        Ok(losses)
    }

    /// The loss of a global batch, without dropout or gradients.
    pub fn evaluate(&self, step: u64, micro_batches: &[Batch]) -> Result<Losses> {
        let counts = self.count(micro_batches)?;
        let terms = Executor::run(self, Goal::Loss, step, micro_batches, counts)?.terms;
        let sums = self.read_summary(&terms, None)?;
        Losses::total(&self.mesh.world, terms, &sums, counts)
    }

    /// The whole logits of this rank's `batch`, `[batch, seq, vocab]`; `None` on all stages but the last.
    pub fn logits(&self, batch: &Batch) -> Result<Option<Tensor<3>>> {
        batch.check(&self.plan.model)?;
        let goal = Goal::Logits {
            last_only: false,
            cache: None,
        };
        let outcome = Executor::run(
            self,
            goal,
            0,
            std::slice::from_ref(batch),
            Counts::default(),
        )?;
        Term::run_checks(&outcome.terms)?;
        Ok(outcome.logits)
    }

    /// Every rank's small `value`, in rank order; also a barrier. All ranks must name the same `operation`.
    ///
    /// Values travel as JSON, so send a float that may not be finite as its bits.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        operation: &str,
        value: T,
    ) -> Result<Vec<T>> {
        self.mesh.world.exchange(operation, value)
    }

    /// What a model's layers see of this rank.
    pub(crate) fn runtime(&self) -> RankRuntime {
        RankRuntime {
            plan: self.plan.clone(),
            tensor_group: self.mesh.tensor.clone(),
            weights: self.weights.clone(),
            gradients: self.gradients.clone(),
        }
    }

    /// A step's one read from the device: the value of each term, and then the values of `more`.
    fn read_summary(&self, terms: &[Term], more: Option<Tensor<1>>) -> Result<Vec<f32>> {
        // The read would never return if ranks had started different collectives.
        self.mesh.world.transport().compare_calls()?;
        Ok(host::read_all(
            terms
                .iter()
                .map(|term| term.sum.clone())
                .chain(more)
                .collect(),
        )?)
    }

    /// Checks this rank's micro-batches, and measures the global batch, whose size every gradient is divided by.
    fn count(&self, micro_batches: &[Batch]) -> Result<Counts> {
        let mut own = Counts::default();
        for batch in micro_batches {
            batch.check(&self.plan.model)?;
            self.plan.layout.check_seq_len(batch.seq_len())?;
            own.sequences += batch.rows().len() as u64;
            own.tokens += (batch.rows().len() * batch.seq_len()) as u64;
            own.targets += batch.target_count() as u64;
        }
        // Naming the number makes ranks that differ in it fail here, not in the middle of a reduction.
        let all = self.mesh.data.exchange(
            &format!("a batch of {} micro-batches", micro_batches.len()),
            own,
        )?;
        Ok(all
            .into_iter()
            .fold(Counts::default(), |sum, counts| Counts {
                tokens: sum.tokens + counts.tokens,
                targets: sum.targets + counts.targets,
                sequences: sum.sequences + counts.sequences,
            }))
    }
}
