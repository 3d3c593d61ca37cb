//! Exact mode: the same bits however a batch is divided among ranks and micro-batches.
//!
//! Float sums depend on their order, and a layout decides that order in three places:
//!
//! 1. Within a kernel, over the sequences of a micro-batch. So each sequence runs alone.
//! 2. Over micro-batches and data-parallel ranks. So each sequence's gradients are rounded to integers and added as such
//!    (`state/fixed_point.rs`, `data_parallel/exact.rs`), as are the losses and the norm (`bookkeeping/sum.rs`).
//! 3. Over tensor-parallel ranks, where the transport chooses. So those sums go in rank order (`runtime.rs`).
//!
//! Built-in kernels give the same bits on any number of threads. A program's own code is tested for that here.

use std::borrow::Cow;

use ashloom_core::{Batch, host};

use super::parts::Engine;
use crate::bookkeeping::Losses;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::pipeline::Run;

/// Refuses what cannot be exact.
pub(super) fn check(layout: &Layout, has_graphs: bool) -> Result<()> {
    if layout.ep > 1 {
        return Err(Error::Layout(format!(
            "--exact cannot have ep {}, under which an expert's products mix the sequences of several ranks; use ep 1, \
             and divide the experts with --zero 3 or --tp",
            layout.ep
        )));
    }
    if has_graphs {
        return Err(Error::Layout(
            "--exact cannot have --graphs, which add gradients as floats; leave out one of the two"
                .into(),
        ));
    }
    Ok(())
}

impl Engine {
    /// The `micro_batches` as they are run: in an exact run, a sequence at a time.
    pub(super) fn as_run<'a>(&self, micro_batches: &'a [Batch]) -> Result<Cow<'a, [Batch]>> {
        if !self.plan.is_exact {
            return Ok(micro_batches.into());
        }
        let mut sequences = Vec::new();
        for batch in micro_batches {
            for (row, sample) in batch.rows().zip(batch.samples()) {
                sequences.push(Batch::new(vec![sample.clone()], row)?);
            }
        }
        Ok(sequences.into())
    }

    /// Whether the next step is to be run twice. Like the other probes, this one comes at steps 1, 64, 4,096 and so on.
    pub(super) fn is_repetition_due(&self) -> bool {
        let step = self.executor.steps_begun() + 1;
        let has_own_code = self.model().has_own_code() || self.executor.has_objective();
        self.plan.is_exact
            && has_own_code
            && step.is_power_of_two()
            && step.ilog2().is_multiple_of(6)
    }

    /// Computes a step's gradients twice, first on another number of threads, and fails unless both give the same bits.
    pub(super) fn compute_gradients_twice(
        &mut self,
        step: u64,
        micro_batches: &[Batch],
    ) -> Result<Losses> {
        let is_on_cpu = host::is_cpu(&self.device());
        let mut rehearse = || self.compute_gradients(step, micro_batches, Run::Rehearsal);
        let rehearsed = if is_on_cpu {
            let threads = if rayon::current_num_threads() == 1 {
                3
            } else {
                1
            };
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
            let pool = pool.map_err(|error| {
                Error::Device(format!("cannot start threads: {error}; use fewer ranks"))
            })?;
            pool.install(rehearse)?
        } else {
            rehearse()?
        };
        let rehearsed_norm = self.stores.gradients.norm();

        self.stores.gradients.clear();
        let losses = self.compute_gradients(step, micro_batches, Run::Real)?;

        let mut numbers = vec![("the loss".to_owned(), rehearsed.loss, losses.loss)];
        for (name, &value) in &losses.terms {
            let earlier = rehearsed.terms.get(name).copied().unwrap_or(f64::INFINITY);
            numbers.push((format!("the term `{name}`"), earlier, value));
        }
        numbers.push((
            "the gradient's norm".to_owned(),
            rehearsed_norm,
            self.stores.gradients.norm(),
        ));

        match numbers
            .iter()
            .find(|(_, first, second)| first.to_bits() != second.to_bits())
        {
            None => Ok(losses),
            Some((what, first, second)) => {
                self.stores.gradients.clear();
                Err(ashloom_core::Error::Model(format!(
                    "the run cannot be exact: step {step} was computed twice, and {what} was {first} and then {second}. \
                     Keep no state between calls, and in place of Burn's `sum` or `mean` over a whole tensor, whose order \
                     varies, use `sum_dim`; or leave out --exact"
                ))
                .into())
            }
        }
    }
}
