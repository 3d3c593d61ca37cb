//! A training step, in the order that a loop calls it, and the passes that only look.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::slice;

use ashloom_core::engine::{Counts, Guess, KvCache, Term};
use ashloom_core::{Batch, host};
use burn::Tensor;

use super::parts::Engine;
use crate::bookkeeping::{Losses, Squares, count_global_batch};
use crate::error::{Error, Result};
use crate::hooks::phase;
use crate::launch::KeepAwake;
use crate::pipeline::{Goal, Outcome, Request, Run, Wanted};
use crate::state::FixedPoint;
use crate::update::{self, OptimizerStep};

impl Engine {
    /// Sets what the model gets from [`Context::epoch`](ashloom_core::Context::epoch), which is at first 0.
    pub fn set_epoch(&mut self, epoch: f64) {
        self.epoch = epoch;
    }

    /// Computes the gradient of the global batch's loss, replacing any earlier one. `step` keys the
    /// dropout masks.
    pub fn forward_backward(&mut self, step: u64, micro_batches: &[Batch]) -> Result<Losses> {
        self.check_intact()?;
        // Nothing of an earlier step may join this one, nor be applied if this one fails.
        self.stores.gradients.clear();
        let micro_batches = self.as_run(micro_batches)?;
        phase!(self.hooks, "forward_backward", {
            if self.is_repetition_due() {
                self.compute_gradients_twice(step, &micro_batches)
            } else {
                self.compute_gradients(step, &micro_batches, Run::Real)
            }
        })
    }

    pub(super) fn compute_gradients(
        &mut self,
        step: u64,
        micro_batches: &[Batch],
        run: Run,
    ) -> Result<Losses> {
        let _awake = self.keep_threads_awake();
        let counts = count_global_batch(&self.plan, &self.mesh.data, micro_batches)?;
        let kernels = &self.compute.kernels;
        if self.plan.is_exact {
            let fixed_point = FixedPoint::new(
                &self.plan,
                kernels.clone(),
                counts.sequences,
                &self.device(),
            );
            self.stores.gradients.sum_in(fixed_point);
        }
        let outcome = self.executor.forward_backward(
            &self.mesh,
            step,
            self.epoch,
            micro_batches,
            counts,
            run,
        )?;

        let summary = phase!(self.hooks, "loss_and_norm", {
            let squares = match self.stores.gradients.overflow() {
                Some(overflow) => {
                    Squares::exact(&self.plan, &**kernels, &outcome.gradients, overflow)?
                }
                None => Squares::of(&self.plan, &**kernels, &outcome.gradients)?,
            };
            self.summarizer
                .summarize(&self.mesh.world, outcome.terms, squares, counts)
        })?;
        self.stores
            .gradients
            .set_reduced(outcome.gradients, summary.gradient_norm);
        Ok(summary.losses)
    }

    /// The norm of the whole model's gradient, each value counted once. NaN if any rank has a value
    /// that is not finite, or that an [exact](crate::EngineBuilder::exact) run's integers cannot hold.
    #[doc(alias = "clip_grad_norm")]
    pub fn gradient_norm(&self) -> Result<f64> {
        Ok(self.stores.gradients.norm())
    }

    /// Applies each parameter's optimizer to its gradient times `gradient_scale`, which is how to
    /// clip, and frees the gradients.
    #[doc(alias = "step", alias = "optimizer_step")]
    pub fn update(&mut self, lr: f64, gradient_scale: f64) -> Result<()> {
        self.check_intact()?;
        for &param in self.plan.placements.keys() {
            if self.plan.trains(param) && self.stores.gradients.reduced(param).is_none() {
                return Err(Error::Misuse(
                    "there is no gradient to apply; call `forward_backward` before each `update`"
                        .into(),
                ));
            }
        }
        if self.plan.is_exact && self.stores.gradients.norm().is_nan() {
            return Err(Error::Misuse(
                "a gradient is beyond the range of an exact run, or not finite; skip the update when `gradient_norm` is NaN".into(),
            ));
        }
        self.saver.make_room()?;

        let _awake = self.keep_threads_awake();
        let step = OptimizerStep {
            plan: &self.plan,
            mesh: &self.mesh,
            kernels: &self.compute.kernels,
            stores: &self.stores,
            lr,
            gradient_scale,
        };
        phase!(self.hooks, "update", {
            self.is_half_updated = true;
            update::run(&step)?;
            self.is_half_updated = false;
            Ok(())
        })
    }

    /// The loss of a global batch, without dropout or gradients.
    pub fn evaluate(&self, step: u64, micro_batches: &[Batch]) -> Result<Losses> {
        self.check_intact()?;
        let _awake = self.keep_threads_awake();
        phase!(self.hooks, "evaluate", {
            let micro_batches = &*self.as_run(micro_batches)?;
            let counts = count_global_batch(&self.plan, &self.mesh.data, micro_batches)?;
            let request = Request {
                goal: Goal::Loss,
                step,
                epoch: self.epoch,
                micro_batches,
                counts,
            };
            let outcome = self.executor.forward(&self.mesh, request)?;
            let summary = self.summarizer.summarize(
                &self.mesh.world,
                outcome.terms,
                Squares::None,
                counts,
            )?;
            Ok(summary.losses)
        })
    }

    /// The whole logits of this rank's `batch`, `[batch, seq, vocab]`; `None` on all stages but the last.
    pub fn logits(&self, batch: &Batch) -> Result<Option<Tensor<3>>> {
        self.logits_for(
            Goal::Logits {
                wanted: Wanted::All,
                cache: None,
            },
            batch,
        )
    }

    /// The log-probability of each of the `guesses` about this rank's `batch`; `None` on all stages but the last.
    /// With a `cache`, the batch continues the texts in it, and is added to them.
    #[doc(hidden)]
    pub fn log_probs(
        &self,
        batch: &Batch,
        guesses: &[Guess],
        cache: Option<&RefCell<KvCache>>,
    ) -> Result<Option<Vec<f32>>> {
        let wanted = Wanted::LogProbs(guesses);
        let outcome = self.look(Goal::Logits { wanted, cache }, batch)?;
        if let Some(cache) = cache {
            cache.borrow_mut().advance(batch.seq_len());
        }
        Ok(outcome.log_probs)
    }

    /// The hidden states of this rank's `batch`, each `[batch, seq, embed]`. State 0 is the embedding's
    /// output, and state `n` is what `n` blocks have made of it, before any final norm. A rank of a
    /// pipeline gets those of its own stage.
    ///
    /// # Errors
    /// [`Error::Model`] if `batch` has a token or a position that the model lacks, or if the model
    /// fails. [`Error::Misuse`] if an earlier update failed halfway.
    ///
    /// # Example
    /// ```
    /// # use ashloom_core::Batch;
    /// # use ashloom_parallel::Engine;
    /// # fn example(engine: &Engine) -> ashloom_parallel::Result<()> {
    /// let batch = Batch::of_tokens(&[5, 6, 7])?;
    /// for (blocks, state) in engine.hidden_states(&batch)? {
    ///     println!("after {blocks} blocks: {state}");
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "output_hidden_states", alias = "activations")]
    pub fn hidden_states(&self, batch: &Batch) -> Result<BTreeMap<usize, Tensor<3>>> {
        Ok(self.look(Goal::HiddenStates, batch)?.hidden_states)
    }

    pub(super) fn logits_for(&self, goal: Goal, batch: &Batch) -> Result<Option<Tensor<3>>> {
        Ok(self.look(goal, batch)?.logits)
    }

    /// A forward pass on this rank's own `batch`, which is no part of a global one.
    fn look(&self, goal: Goal, batch: &Batch) -> Result<Outcome> {
        self.check_intact()?;
        self.plan.model.check_batch(batch)?;
        let request = Request {
            goal,
            step: 0,
            epoch: self.epoch,
            micro_batches: slice::from_ref(batch),
            counts: Counts::default(),
        };
        let _awake = self.keep_threads_awake();
        let outcome = self.executor.forward(&self.mesh, request)?;
        Term::run_checks(&outcome.terms)?;
        Ok(outcome)
    }

    /// A GPU's kernels do not run on the rank's threads, so those may sleep.
    fn keep_threads_awake(&self) -> Option<KeepAwake> {
        if host::is_cpu(&self.device()) {
            KeepAwake::start()
        } else {
            None
        }
    }
}
