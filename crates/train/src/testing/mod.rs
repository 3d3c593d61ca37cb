//! Checks that a model computes under any layout what it computes on one rank, and what PyTorch does.

mod compare;
mod reference;
mod snapshot;

use std::sync::Arc;

use ashloom_core::{Key, Model, Sample};
use ashloom_parallel::{Engine, EngineBuilder, Layout, Training, launch_threads};
pub use compare::{Tensors, check_match};
pub use reference::check_reference;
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
    let on = |layout: &Layout| Engine::builder(model.clone(), layout.clone());
    let reference = gradients(on(&Layout::default()), 1, batch, batch.len())?;

    // The gradient of an early parameter passes through all later ones, so the last one that differs
    // is nearest the fault.
    let last_first = model.params().iter().rev().map(|param| param.path());
    let result = gradients(on(layout), layout.ranks(), batch, 1)
        .and_then(|got| compare::check_in_order(&got, &reference, last_first));
    under(layout, result)
}

/// `result`, with the layout named in a mismatch.
fn under(layout: &Layout, result: Result<()>) -> Result<()> {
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
        let mut sample = Sample::next_token(&tokens);
        // Every other sample packs two documents, which do not end where a shard of the positions does.
        if row % 2 == 1 {
            sample.documents = Some((0..seq_len).map(|at| u32::from(at > seq_len / 2)).collect());
        }
        sample
    };
    (0..2 * layout.dp * layout.pp).map(sample).collect()
}

/// Every parameter's whole gradient for `batch`.
fn gradients(
    builder: EngineBuilder,
    ranks: usize,
    batch: &[Sample],
    micro_batch: usize,
) -> Result<Tensors> {
    let training = Training::new(Arc::new(Sgd::default()), 0.0);
    let builder = builder.training(|_| Some(training.clone()));
    builder.check()?;

    let snapshots = launch_threads(ranks, None, |world| {
        let mut engine = builder.build(world)?;
        let sample_at = |row: usize| Ok::<_, Error>(batch[row].clone());
        let micro_batches = engine.micro_batches(batch.len(), micro_batch, sample_at)?;
        engine.forward_backward(1, &micro_batches)?;
        Ok::<_, Error>(Snapshot::of(&engine))
    })?;
    Ok(Snapshot::merge(snapshots)?.gradients)
}
