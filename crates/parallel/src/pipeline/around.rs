//! What data parallelism does before and after each part, in each kind of pass.

use std::sync::{Arc, Mutex};

use crate::data_parallel::{Gatherer, Reducer};
use crate::error::Result;
use crate::lock::lock;
use crate::runner::AroundParts;
use crate::state::{Contribution, GradientStore};

/// A forward pass only needs each part's weights.
#[derive(Clone)]
pub(super) struct Gather(pub Arc<Mutex<Gatherer>>);

impl AroundParts for Gather {
    fn before(&self, part: usize, next: Option<usize>) -> Result<()> {
        lock(&self.0).gather(part, next)
    }

    fn after(&self, part: usize) -> Result<()> {
        lock(&self.0).release(part);
        Ok(())
    }
}

/// A whole backward pass also sends off each part's weight gradients.
#[derive(Clone)]
pub(super) struct GatherAndReduce {
    pub gather: Gather,
    pub reducer: Arc<Mutex<Reducer>>,
}

impl AroundParts for GatherAndReduce {
    fn before(&self, part: usize, next: Option<usize>) -> Result<()> {
        self.gather.before(part, next)
    }

    fn after(&self, part: usize) -> Result<()> {
        self.gather.after(part)?;
        lock(&self.reducer).part_done(part)
    }
}

/// The weight gradients of one part, not yet computed.
pub(super) struct DeferredPart {
    pub part: usize,
    pub contributions: Vec<Contribution>,
}

/// The first half of a split backward pass collects the weight gradients' jobs without running them.
#[derive(Clone)]
pub(super) struct GatherAndDefer {
    pub gather: Gather,
    pub gradients: Arc<GradientStore>,
    pub deferred: Arc<Mutex<Vec<DeferredPart>>>,
}

impl AroundParts for GatherAndDefer {
    fn before(&self, part: usize, next: Option<usize>) -> Result<()> {
        self.gradients.start_deferring();
        self.gather.before(part, next)
    }

    fn after(&self, part: usize) -> Result<()> {
        self.gather.after(part)?;
        let contributions = self.gradients.stop_deferring();
        lock(&self.deferred).push(DeferredPart {
            part,
            contributions,
        });
        Ok(())
    }
}
