//! The loop that continues a batch of prompts, a token at a time.
//!
//! All texts of a batch are always at the same position, so no padding is needed. The model reads as much of each prompt
//! as the shortest has, at once. From there it takes a step for all texts together, in which a text that is still within
//! its prompt gets the prompt's next token in place of a chosen one.
//!
//! ```text
//!          at once     step  step  step
//! text 0   p p p       new   new   new
//! text 1   p p p       p     p     new
//! ```

use std::ops::ControlFlow;

use ashloom_core::Key;
use ashloom_parallel::{Engine, Generation};
use serde::{Deserialize, Serialize};

use super::sampling::Sampling;
use crate::tokenizer::text_stream::TextStream;
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer};

/// The default of `eval.sample_tokens`.
const SAMPLE_TOKENS: usize = 64;

/// What a model wrote after a prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The text, without the prompt and without a stop token.
    pub text: String,
    /// The number of tokens in it.
    pub tokens: usize,
    /// Whether the model ended it with a stop token.
    pub is_finished: bool,
}

/// The tokens that a text starts with.
#[derive(Clone, Copy)]
pub(super) struct Prompt<'a> {
    /// Gives the text random draws of its own, whichever batch it is in.
    pub number: u64,
    /// At least one.
    pub tokens: &'a [u32],
}

pub(crate) struct Decoder {
    pub(super) tokenizer: Tokenizer,
    pub(super) sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    /// A model's vocabulary may be padded with ids that have no text.
    ids_with_text: usize,
}

/// A text that is being written.
struct Text<'a> {
    prompt: Prompt<'a>,
    draws: Key,
    stream: TextStream<'a>,
    completion: Completion,
}

/// What one rank makes of a step's logits.
#[derive(Serialize, Deserialize)]
enum Vote {
    /// The next token of each text.
    Tokens(Vec<u32>),
    NotFinite,
    /// The rank is on an earlier stage of a pipeline.
    NoLogits,
}

impl Decoder {
    /// `source` must already be configured by `config`.
    pub(super) fn new(
        source: &ModelSource,
        config: &RunConfig,
        sampling: Sampling,
    ) -> Result<Self> {
        sampling.check()?;
        let Some(tokenizer) = source.tokenizer() else {
            return Err(Error::Input(
                "the model has no tokenizer of its own; add --tokenizer bytes, or name a tokenizer.json".into(),
            ));
        };
        tokenizer.check_fits(source.model())?;

        let mut stop_tokens = source.stop_tokens()?;
        stop_tokens.extend(tokenizer.end_of_text(config.data.end_of_text.as_deref())?);
        stop_tokens.extend(&source.end_tokens);
        if sampling.chat {
            stop_tokens.extend(tokenizer.end_of_turn());
        }
        Ok(Self {
            ids_with_text: tokenizer.vocab_size()?.max(1),
            tokenizer,
            sampling,
            stop_tokens,
        })
    }

    /// The decoder for the prompts in `eval.sample`, if there are any. It takes the likeliest tokens, so that only the
    /// model makes one sample differ from the last.
    pub(crate) fn for_samples(source: &ModelSource, config: &RunConfig) -> Result<Option<Self>> {
        let eval = &config.eval;
        if eval.sample.is_empty() {
            return Ok(None);
        }
        let sampling = Sampling {
            max_tokens: eval.sample_tokens.unwrap_or(SAMPLE_TOKENS),
            temperature: 0.0,
            chat: eval.sample_chat,
            ..Sampling::default()
        };
        let decoder = Self::new(source, config, sampling)?;
        // A prompt that cannot be encoded is refused now, and not after many steps.
        for prompt in &eval.sample {
            decoder.encode_prompt(prompt)?;
        }
        Ok(Some(decoder))
    }

    /// At least one token.
    pub(crate) fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokenizer = &self.tokenizer;
        let tokens = if self.sampling.chat {
            tokenizer.encode(&tokenizer.chat_template()?.prompt(&[("user", prompt)])?)?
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

    /// [`Decoder::continue_each`] for one prompt, with this `number` and these `tokens`.
    pub(crate) fn continue_one(
        &self,
        engine: &Engine,
        generation: &mut Generation,
        number: u64,
        tokens: &[u32],
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let prompts = [Prompt { number, tokens }];
        Ok(self
            .continue_each(engine, generation, &prompts, on_text)?
            .swap_remove(0))
    }

    /// Appends each of the `prompts` to its text in `generation`, and continues them. Collective.
    ///
    /// Each new piece of any text goes to `on_text`. If that breaks off on any rank, all texts end.
    pub(super) fn continue_each(
        &self,
        engine: &Engine,
        generation: &mut Generation,
        prompts: &[Prompt],
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Vec<Completion>> {
        let mut texts: Vec<_> = prompts.iter().map(|&prompt| self.start(prompt)).collect();
        let mut position = prompts
            .iter()
            .map(|prompt| prompt.tokens.len())
            .min()
            .unwrap_or(0);
        let mut unread: Vec<_> = prompts
            .iter()
            .map(|prompt| prompt.tokens[..position].to_vec())
            .collect();

        while !texts.iter().all(|text| self.has_ended(text)) {
            let rows: Vec<_> = unread.iter().map(Vec::as_slice).collect();
            let logits = generation.extend_each(&rows)?;
            let tokens = agree(engine, self.vote(&texts, position, logits))?;

            let mut breaks_off = false;
            for (text, &token) in texts.iter_mut().zip(&tokens) {
                if position < text.prompt.tokens.len() || self.has_ended(text) {
                    continue;
                }
                if self.stop_tokens.contains(&token) {
                    text.completion.is_finished = true;
                    continue;
                }
                let piece = text.stream.push(token)?;
                text.completion.text += &piece;
                text.completion.tokens += 1;
                breaks_off |= !piece.is_empty() && on_text(&piece).is_break();
            }
            if engine.any_rank("whether to go on", [breaks_off])? == [true] {
                break;
            }
            unread = tokens.into_iter().map(|token| vec![token]).collect();
            position += 1;
        }
        Ok(texts.into_iter().map(|text| text.completion).collect())
    }

    fn start<'a>(&'a self, prompt: Prompt<'a>) -> Text<'a> {
        let first_draws = Key::new(self.sampling.seed).named("sample");
        let draws = match prompt.number {
            0 => first_draws,
            number => first_draws.named("prompt").at(number),
        };
        Text {
            prompt,
            draws,
            stream: TextStream::after(&self.tokenizer, prompt.tokens),
            completion: Completion::default(),
        }
    }

    fn has_ended(&self, text: &Text) -> bool {
        text.completion.is_finished || text.completion.tokens >= self.sampling.max_tokens
    }

    /// The token of each text at `position`, given this rank's `logits`, `[texts, vocab]`.
    fn vote(&self, texts: &[Text], position: usize, logits: Option<Vec<f32>>) -> Vote {
        let Some(logits) = logits else {
            return Vote::NoLogits;
        };
        if logits.iter().any(|logit| logit.is_nan()) {
            return Vote::NotFinite;
        }

        let mut tokens = Vec::new();
        for (text, logits) in texts.iter().zip(logits.chunks(logits.len() / texts.len())) {
            let token = match text.prompt.tokens.get(position) {
                Some(&token) => token,
                // A text that has ended stays in the batch, and what it reads no longer matters.
                None if self.has_ended(text) => 0,
                None => {
                    let draw = text.draws.at(text.completion.tokens as u64).uniform();
                    self.sampling.choose(&logits[..self.ids_with_text], draw)
                }
            };
            tokens.push(token);
        }
        Vote::Tokens(tokens)
    }
}

/// The tokens of the first rank that has logits. Ranks may differ by rounding, and must go on with the same texts.
fn agree(engine: &Engine, own: Vote) -> Result<Vec<u32>> {
    let mut votes = engine.exchange("the next token", own)?.into_iter();
    match votes.find(|vote| !matches!(vote, Vote::NoLogits)) {
        Some(Vote::Tokens(tokens)) => Ok(tokens),
        _ => Err(Error::Diverged(
            "the model's logits are not finite; use an earlier checkpoint".into(),
        )),
    }
}
