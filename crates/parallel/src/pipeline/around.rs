//! What data parallelism does before and after each part, in each kind of pass.

use crate::data_parallel::{Gatherer, Reducer};
use crate::error::Result;
use crate::runner::AroundParts;
use crate::state::{Contribution, GradientStore};

/// A forward pass only needs each part's weights.
impl AroundParts for Gatherer<'_> {
    fn before(&mut self, part: usize, next: Option<usize>) -> Result<()> {
        self.gather(part, next)
    }

    fn after(&mut self, part: usize) -> Result<()> {
        self.release(part);
        Ok(())
    }
}

/// A whole backward pass also sends off each part's weight gradients.
pub(super) struct GatherAndReduce<'a, 'run> {
    pub gatherer: &'a mut Gatherer<'run>,
    pub reducer: &'a mut Reducer<'run>,
}

impl AroundParts for GatherAndReduce<'_, '_> {
    fn before(&mut self, part: usize, next: Option<usize>) -> Result<()> {
        self.gatherer.gather(part, next)
    }

    fn after(&mut self, part: usize) -> Result<()> {
        self.gatherer.release(part);
        self.reducer.part_done(part)
    }
}

/// The weight gradients of one part, not yet computed.
pub(super) struct DeferredPart {
    pub part: usize,
    pub contributions: Vec<Contribution>,
}

/// The first half of a split backward pass collects the weight gradients' jobs without running them.
pub(super) struct GatherAndDefer<'a, 'run> {
    pub gatherer: &'a mut Gatherer<'run>,
    pub gradients: &'a GradientStore,
    pub deferred: &'a mut Vec<DeferredPart>,
}

impl AroundParts for GatherAndDefer<'_, '_> {
    fn before(&mut self, part: usize, next: Option<usize>) -> Result<()> {
        self.gradients.start_deferring();
        self.gatherer.gather(part, next)
    }

    fn after(&mut self, part: usize) -> Result<()> {
        self.gatherer.release(part);
        let contributions = self.gradients.stop_deferring();
        self.deferred.push(DeferredPart {
            part,
            contributions,
        });
        Ok(())
    }
}
