//! Text from a model, one token at a time.

mod sampling;
mod text_stream;

use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use ashloom_core::Key;
use ashloom_parallel::{Engine, launch, launch_threads};
pub use sampling::Sampling;
use text_stream::TextStream;

use crate::{Error, ModelSource, Result, RunConfig, Tokenizer, memory};

/// The continuation of `prompt`, up to one of the model's stop tokens.
pub fn generate(source: &ModelSource, prompt: &str, sampling: &Sampling) -> Result<String> {
    generate_with(source, &RunConfig::default(), prompt, sampling, |_| {
        ControlFlow::Continue(())
    })
}

/// [`generate`] with the model, tokenizer and machine settings of `config`, and under its
/// layout, which must have pp 1.
///
/// Each new piece of text goes to `on_text`, which may break off. No piece splits a character.
/// Of several processes, only the first gets pieces.
pub fn generate_with(
    source: &ModelSource,
    config: &RunConfig,
    prompt: &str,
    sampling: &Sampling,
    on_text: impl FnMut(&str) -> ControlFlow<()> + Send,
) -> Result<String> {
    sampling.check()?;
    config.check_machine()?;
    if config.parallel.pp > 1 {
        return Err(Error::Input("a pipeline cannot generate, since it would work on one token at a time; use --tp, --ep or --zero 3 to divide the model".into()));
    }
    let source = source.configured(config)?;
    let Some(tokenizer) = source.tokenizer() else {
        return Err(Error::Input(
            "the model has no tokenizer of its own; add --tokenizer bytes, or name a tokenizer.json".into(),
        ));
    };
    tokenizer.check_fits(source.model())?;

    let mut stop_tokens = source.stop_tokens()?;
    stop_tokens.extend(tokenizer.end_of_text(config.data.end_of_text.as_deref())?);
    stop_tokens.extend(&source.end_tokens);
    let decoder = Decoder {
        tokenizer: &tokenizer,
        sampling,
        stop_tokens,
    };
    let prompt = decoder.encode_prompt(prompt)?;
    let builder = source.engine(config);
    source.check_base(config.checkpoint.memory_budget, None)?;
    builder.check()?;
    memory::check_weights(source.model(), config)?;

    let on_text = Mutex::new(on_text);
    let continue_on_rank = |world| {
        let engine = builder.build(world)?;
        let is_first = engine.rank() == 0;
        let show = |piece: &str| match is_first {
            true => on_text.lock().unwrap_or_else(PoisonError::into_inner)(piece),
            false => ControlFlow::Continue(()),
        };
        decoder.continue_text(&engine, source.context_len, &prompt, show)
    };
    let mut texts = match config.parallel.ranks() {
        // One rank works alone, also in a process that a launcher has started.
        1 => launch_threads(1, config.run.threads, continue_on_rank)?,
        ranks => launch(ranks, config.run.threads, continue_on_rank)?,
    };
    Ok(texts.swap_remove(0))
}

struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    sampling: &'a Sampling,
    stop_tokens: Vec<u32>,
}

impl Decoder<'_> {
    /// At least one token.
    fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer;
        let tokens = if self.sampling.chat {
            tokenizer.encode(&tokenizer.chat_template()?.prompt(prompt)?)?
        } else {
            let (before_text, _) = tokenizer.frame()?;
            [before_text, tokenizer.encode(prompt)?].concat()
        };
        if !tokens.is_empty() {
            return Ok(tokens);
        }
        // Start as after the end of a document, or else of a line.
        match self.stop_tokens.first() {
            Some(&token) => Ok(vec![token]),
            None => tokenizer.encode("\n"),
        }
    }

    fn continue_text(
        &self,
        engine: &Engine,
        window: usize,
        prompt: &[u32],
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<String> {
        // A model's vocabulary may be padded with ids that have no text.
        let ids_with_text = self.tokenizer.vocab_size()?.max(1);
        let key = Key::new(self.sampling.seed).named("sample");
        let mut stream = TextStream::after(self.tokenizer, prompt);

        let mut generation = engine.generation(window);
        let mut unread = prompt.to_vec();
        let mut text = String::new();
        for index in 0..self.sampling.max_tokens as u64 {
            let logits = generation.extend(&unread)?;
            if logits.iter().any(|logit| logit.is_nan()) {
                return Err(Error::Diverged(
                    "the model's logits are not finite; use an earlier checkpoint".into(),
                ));
            }
            let own_token = self
                .sampling
                .choose(&logits[..ids_with_text], key.at(index).uniform());
            // Ranks may differ by rounding, and must go on with the same text.
            let token = engine.exchange("the next token", own_token)?[0];
            if self.stop_tokens.contains(&token) {
                break;
            }

            let piece = stream.push(token)?;
            text += &piece;
            let breaks_off = !piece.is_empty() && on_text(&piece).is_break();
            if engine.any_rank("whether to go on", [breaks_off])? == [true] {
                break;
            }
            unread = vec![token];
        }
        Ok(text)
    }
}
