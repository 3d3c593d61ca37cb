//! Tests of a part's code, for mistakes that would otherwise give wrong results in silence.
//!
//! Each test runs the part a few more times, in ways that must agree, and changes no result.

mod batch;
mod cache;
mod context;
mod made_up;

use super::forward::Activations;
use crate::pass::Pass;
use crate::{Model, Result};

impl Pass<'_> {
    /// Makes the tests of part `index` that are due in this pass. `input` is what the part is about
    /// to be given. Collective.
    pub fn probe(&self, model: &Model, index: usize, input: &Activations) -> Result<()> {
        let part = &model.parts()[index];
        if self.probing_batch && !part.is_built_in() {
            batch::probe(self, model, part, input)?;
        }
        if self.probing && self.context_parallel {
            context::probe(self, model, part, input)?;
        }
        if self.cache.is_some_and(|cache| cache.borrow().is_empty()) && !part.is_built_in() {
            cache::probe(self, model, part, input)?;
        }
        Ok(())
    }
}
