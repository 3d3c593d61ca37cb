//! Checks that a model computes under any layout what it computes on one rank.

mod compare;
mod snapshot;

use std::sync::Arc;

use ashloom_core::{Key, Model, Sample};
use ashloom_parallel::{Engine, Layout, Training, launch_threads};
pub use compare::{Tensors, check_match};
pub use snapshot::{Snapshot, WholeState};

use crate::optim::Sgd;
use crate::{Error, Result};

const SHORTEST_SEQ_LEN: usize = 8;

/// Runs a step of `model` on random tokens under each layout, and reports the first parameter whose
/// gradient differs from the one-rank run's. Use a small configuration: every gradient is gathered.
pub fn check_layouts(model: impl Into<Arc<Model>>, layouts: &[Layout]) -> Result<()> {
    let model = model.into();
    for layout in layouts {
        layout.check(&model)?;
        check_layout_on(model.clone(), layout, &random_batch(&model, layout))?;
    }
    Ok(())
}

/// [`check_layouts`] for one layout on a global batch of your own, such as one with fields or documents.
pub fn check_layout_on(
    model: impl Into<Arc<Model>>,
    layout: &Layout,
    batch: &[Sample],
) -> Result<()> {
    let model = model.into();
    let reference = gradients(&model, &Layout::default(), batch, batch.len())?;

    // The gradient of an early parameter passes through all later ones, so the last one that differs
    // is nearest the fault.
    let last_first = model.params().iter().rev().map(|param| param.path());
    let result = gradients(&model, layout, batch, 1)
        .and_then(|got| compare::check_in_order(&got, &reference, last_first));
    match result {
        Err(Error::Mismatch(what)) => Err(Error::Mismatch(format!("under {layout}, {what}"))),
        other => other,
    }
}

/// Enough short samples to fill a pipeline twice, of a length that sequence and context parallelism can divide.
fn random_batch(model: &Model, layout: &Layout) -> Vec<Sample> {
    let longest = model.max_positions() / layout.tp * layout.tp;
    let seq_len = SHORTEST_SEQ_LEN
        .max(2 * layout.cp * layout.tp)
        .next_multiple_of(layout.tp)
        .min(longest)
        .max(1) as u64;
    let sample = |row: usize| {
        let token = |at| (Key::new(row as u64).at(at).bits() % model.vocab_size() as u64) as u32;
        let tokens: Vec<_> = (0..=seq_len).map(token).collect();
        Sample::next_token(&tokens)
    };
    (0..2 * layout.dp * layout.pp).map(sample).collect()
}

/// Every parameter's whole gradient for `batch`.
fn gradients(
    model: &Arc<Model>,
    layout: &Layout,
    batch: &[Sample],
    micro_batch: usize,
) -> Result<Tensors> {
    let training = Training::new(Arc::new(Sgd::default()), 0.0);
    let builder =
        Engine::builder(model.clone(), layout.clone()).training(|_| Some(training.clone()));
    builder.check()?;

    let snapshots = launch_threads(layout.ranks(), None, |world| {
        let mut engine = builder.build(world)?;
        let sample_at = |row: usize| Ok::<_, Error>(batch[row].clone());
        let micro_batches = engine.micro_batches(batch.len(), micro_batch, sample_at)?;
        engine.forward_backward(1, &micro_batches)?;
        Ok::<_, Error>(Snapshot::of(&engine))
    })?;
    Ok(Snapshot::merge(snapshots)?.gradients)
}
