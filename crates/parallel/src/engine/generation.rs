//! Logits for a text that grows, with a KV cache.

use std::cell::RefCell;

use ashloom_core::engine::KvCache;
use ashloom_core::host::Values;
use ashloom_core::{Batch, Sample};

use super::parts::Engine;
use crate::error::{Error, Result};
use crate::pipeline::{Goal, Wanted};

/// A text that grows one token at a time. Earlier keys and values are cached if all parts are tokenwise.
pub struct Generation<'a> {
    engine: &'a Engine,
    window: usize,
    /// The tokens of each text. All are equally long.
    texts: Vec<Vec<u32>>,
    /// How many of the tokens are the prompt: those of the first call.
    prompt_len: usize,
    cache: Option<RefCell<KvCache>>,
}

impl Engine {
    /// Starts an empty text, of which the model will see at most the last `window` tokens.
    pub fn generation(&self, window: usize) -> Generation<'_> {
        let model = self.model();
        let can_cache = model.parts().iter().all(|part| part.is_tokenwise());
        Generation {
            engine: self,
            window: window.clamp(1, model.max_positions()),
            texts: Vec::new(),
            prompt_len: 0,
            cache: can_cache.then(RefCell::default),
        }
    }
}

impl Generation<'_> {
    /// Appends at least one token, and returns the logits of the one after them. Collective, and for
    /// layouts with pp 1.
    pub fn extend(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        if tokens.is_empty() || self.engine.layout().pp > 1 {
            return Err(Error::Misuse(
                "generation needs at least one new token, and a layout with pp 1".into(),
            ));
        }
        Ok(self.extend_each(&[tokens])?.unwrap_or_default())
    }

    /// [`Generation::extend`] for a batch of texts, each of which gets equally many tokens. The logits are
    /// `[texts, vocab]`, and in a pipeline only the last stage has them.
    #[doc(hidden)]
    pub fn extend_each(&mut self, tokens: &[&[u32]]) -> Result<Option<Vec<f32>>> {
        let new_len = tokens.first().map_or(0, |first| first.len());
        let is_started = !self.texts.is_empty();
        if new_len == 0
            || tokens.iter().any(|new| new.len() != new_len)
            || (is_started && tokens.len() != self.texts.len())
        {
            return Err(Error::Misuse(
                "each text of a generation needs the same number of new tokens, and at least one"
                    .into(),
            ));
        }
        if !is_started {
            self.texts = vec![Vec::new(); tokens.len()];
            self.prompt_len = new_len;
        }
        for (text, &new) in self.texts.iter_mut().zip(tokens) {
            text.extend(new);
        }
        if self.tokens().len() > self.window {
            self.forget_oldest(new_len);
        }

        let cached = self.cache.as_ref().map_or(0, |cache| cache.borrow().len());
        let samples = self.texts.iter().map(|text| self.unread_part(text, cached));
        let batch = Batch::new(samples.collect(), 0)?;

        let goal = Goal::Logits {
            wanted: Wanted::LastPosition,
            cache: self.cache.as_ref(),
        };
        let logits = self.engine.logits_for(goal, &batch)?; // [texts, 1, vocab]
        if let Some(cache) = &self.cache {
            cache.borrow_mut().advance(batch.seq_len());
        }
        Ok(logits.map(|logits| Values::of(logits).to_vec()))
    }

    /// The tokens of the first text that the model still sees.
    #[doc(hidden)]
    pub fn tokens(&self) -> &[u32] {
        self.texts.first().map_or(&[][..], Vec::as_slice)
    }

    /// The tokens of `text` after the first `cached`.
    fn unread_part(&self, text: &[u32], cached: usize) -> Sample {
        // As in training, targets start at the prompt's last token. That is how attention knows the
        // prompt. The last token's target is not known yet, and none is scored.
        let target = |at: usize| {
            text.get(at + 1)
                .copied()
                .filter(|_| at + 1 >= self.prompt_len)
        };
        let targets = (cached..text.len()).map(target).collect();
        Sample::new(text[cached..].to_vec(), targets)
    }

    /// Positions then start anew, so the cache must be rebuilt. Keeping only half a window makes that
    /// rare.
    fn forget_oldest(&mut self, new_tokens: usize) {
        let keep = self.window.div_ceil(2).max(new_tokens.min(self.window));
        let forgotten = self.tokens().len() - keep;
        for text in &mut self.texts {
            text.drain(..forgotten);
        }
        self.prompt_len = self.prompt_len.saturating_sub(forgotten);
        if let Some(cache) = &mut self.cache {
            *cache = RefCell::default();
        }
    }
}
