//! What an engine is made of, and what it can tell without computing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ashloom_core::kernels::{FastPath, Kernels};
use ashloom_core::{Batch, Model, Sample};
use burn::tensor::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bookkeeping::Summarizer;
use crate::checkpoint::Saver;
use crate::error::{Error, Result};
use crate::hooks::Hooks;
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::pipeline::Executor;
use crate::plan::Plan;
use crate::state::{Shard, Stores};

/// One rank's share of a model: its weights, gradients and optimizer state.
///
/// Methods that compute are collective. Every rank must call them in the same order, and they give
/// every rank the same numbers.
///
/// A failed forward or backward pass leaves the engine as it was, without gradients. A failed
/// [`Engine::update`] leaves the weights half changed, so the engine then refuses all further work.
pub struct Engine {
    pub(super) plan: Arc<Plan>,
    pub(super) mesh: Arc<Mesh>,
    pub(super) stores: Stores,
    pub(super) executor: Executor,
    pub(super) summarizer: Summarizer,
    pub(super) saver: Saver,
    pub(super) hooks: Hooks,
    pub(super) compute: Compute,
    /// A view of the stores for each parameter on this rank's stage.
    pub(super) shards: Vec<Shard>,
    /// Whether an update has begun and not ended, because it failed or panicked.
    pub(super) is_half_updated: bool,
    /// How often [`Engine::set_weight`] has been called.
    pub(super) weights_set: AtomicU64,
    /// What models get from `Context::epoch`.
    pub(super) epoch: f64,
}

/// The kernels that a rank computes with, and how they were chosen.
pub(super) struct Compute {
    pub kernels: Arc<dyn Kernels>,
    pub device_name: String,
    pub fast_paths: Vec<FastPath>,
    pub warnings: Vec<String>,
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
        &self.compute.device_name
    }

    /// The fast GPU paths in use. There are none on the CPU.
    pub fn fast_paths(&self) -> &[FastPath] {
        &self.compute.fast_paths
    }

    /// For each fast path that failed its self-test, what went wrong. These were written to standard
    /// error already.
    #[doc(hidden)]
    pub fn warnings(&self) -> &[String] {
        &self.compute.warnings
    }

    /// What this rank keeps of each parameter on its stage.
    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter()
    }

    /// The rows of a global batch that this rank reads. Context-parallel ranks read the same, whole.
    pub fn rows(&self, batch: usize) -> Range<usize> {
        let layout = self.layout();
        ashloom_store::balanced(batch, layout.dp, self.plan.at.data / layout.cp)
    }

    /// This rank's micro-batches of a global batch of `batch` sequences; `sample` gives the one at a row.
    pub fn micro_batches<E: From<Error>>(
        &self,
        batch: usize,
        micro_batch: usize,
        mut sample: impl FnMut(usize) -> Result<Sample, E>,
    ) -> Result<Vec<Batch>, E> {
        // The samples' length is not known yet, and is checked with the step.
        let any_seq_len = 1;
        let size = self
            .layout()
            .divide_batch(batch, any_seq_len, Some(micro_batch))?;

        let mut micro_batches = Vec::new();
        for first_row in self.rows(batch).step_by(size) {
            let samples = (first_row..first_row + size)
                .map(&mut sample)
                .collect::<Result<_, E>>()?;
            micro_batches.push(Batch::new(samples, first_row).map_err(Error::from)?);
        }
        Ok(micro_batches)
    }

    /// Shows the other ranks that this one is at work. Call it now and then in work of your own that
    /// they wait for, if that may outlast the [deadline](crate::Job::set_deadline).
    pub fn note_progress(&self) {
        self.mesh.world.transport().note_progress();
    }

    /// Every rank's small `value`, in rank order; also a barrier. All ranks must name the same
    /// `operation`.
    ///
    /// Values travel as JSON, so send a float that may not be finite as its bits.
    #[doc(alias = "all_gather_object", alias = "barrier")]
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        operation: &str,
        value: T,
    ) -> Result<Vec<T>> {
        self.mesh.world.exchange(operation, value)
    }

    /// For each of this rank's `flags`, whether any rank has set it: an all-reduce with "or".
    #[doc(hidden)]
    pub fn any_rank<const N: usize>(&self, operation: &str, flags: [bool; N]) -> Result<[bool; N]> {
        let votes = self
            .mesh
            .world
            .all_reduce_numbers(operation, &flags.map(f64::from))?;
        Ok(std::array::from_fn(|flag| votes[flag] > 0.0))
    }

    /// Refuses to compute with, or save, weights that a failed update has left.
    pub(super) fn check_intact(&self) -> Result<()> {
        if self.is_half_updated {
            return Err(Error::Misuse(
                "an update failed and left the weights half changed; build a new engine from the last checkpoint".into(),
            ));
        }
        Ok(())
    }
}
