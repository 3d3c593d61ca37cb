use std::cell::RefCell;

use ashloom_core::engine::{Counts, KvCache, Term};
use ashloom_core::host::Values;
use ashloom_core::{Batch, Sample};

use crate::pipeline::{Executor, Goal};
use crate::{Engine, Error, Result};

/// A text that grows one token at a time. Earlier keys and values are cached if all parts are tokenwise.
pub struct Generation<'a> {
    engine: &'a Engine,
    window: usize,
    tokens: Vec<u32>,
    cache: Option<RefCell<KvCache>>,
}

impl Engine {
    /// Starts an empty text, of which the model will see at most the last `window` tokens.
    pub fn generation(&self, window: usize) -> Generation<'_> {
        let cache = self
            .model()
            .parts()
            .iter()
            .all(|part| part.is_tokenwise())
            .then(RefCell::default);
        Generation {
            engine: self,
            window: window.clamp(1, self.model().max_positions()),
            tokens: Vec::new(),
            cache,
        }
    }
}

impl Generation<'_> {
    /// Appends at least one token, and returns the logits of the one after them. Collective, and for layouts with pp 1.
    pub fn extend(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        if tokens.is_empty() || self.engine.layout().pp > 1 {
            return Err(Error::Misuse(
                "generation needs at least one new token, and a layout with pp 1".into(),
            ));
        }
        self.tokens.extend(tokens);
        if self.tokens.len() > self.window {
            // Positions start anew, so the cache is rebuilt. Keeping half a window makes that rare.
            let keep = self.window.div_ceil(2).max(tokens.len().min(self.window));
            self.tokens.drain(..self.tokens.len() - keep);
            self.cache = self.cache.take().map(|_| RefCell::default());
        }
        let unread = &self.tokens[self.cache.as_ref().map_or(0, |cache| cache.borrow().len())..];
        let batch = [Batch::new(
            vec![Sample::new(unread.to_vec(), vec![None; unread.len()])],
            0,
        )?];
        batch[0].check(self.engine.model())?;
        let goal = Goal::Logits {
            last_only: true,
            cache: self.cache.as_ref(),
        };
        let outcome = Executor::run(self.engine, goal, 0, &batch, Counts::default())?;
        Term::run_checks(&outcome.terms)?;
        self.cache
            .iter()
            .for_each(|cache| cache.borrow_mut().advance(unread.len()));
        Ok(outcome
            .logits
            .map(|logits| Values::of(logits).to_vec())
            .unwrap_or_default())
    }
}
