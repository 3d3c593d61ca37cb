//! Text from a model, one token at a time.

use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use ashloom_core::Key;
use ashloom_parallel::launch_threads;

use crate::{Error, ModelSource, Result, RunConfig, Tokenizer, memory};

/// How tokens are chosen.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f64,
    /// Chooses among this many likeliest tokens only.
    pub top_k: Option<usize>,
    /// Chooses among the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: f64,
    /// Fixes the draws.
    pub seed: u64,
    /// Whether the prompt is a user's message, to be put through the model's chat template.
    pub chat: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_tokens: 200,
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            seed: 0,
            chat: false,
        }
    }
}

impl Sampling {
    fn check(&self) -> Result<()> {
        let problem = match self {
            _ if !(self.temperature >= 0.0 && self.temperature.is_finite()) => {
                "the temperature must be a number of at least 0"
            }
            _ if self.top_k == Some(0) => "top-k must be at least 1",
            _ if !(self.top_p > 0.0 && self.top_p <= 1.0) => "top-p must be above 0 and at most 1",
            _ => return Ok(()),
        };
        Err(Error::Input(problem.into()))
    }

    /// `draw` is uniform in `[0, 1)`.
    fn choose(&self, logits: &[f32], draw: f64) -> u32 {
        let mut ranked: Vec<(f64, u32)> = logits
            .iter()
            .map(|&logit| f64::from(logit))
            .zip(0..)
            .collect();
        let likelier = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let keep = if self.temperature == 0.0 {
            1
        } else {
            self.top_k.unwrap_or(usize::MAX).min(ranked.len())
        };
        ranked.select_nth_unstable_by(keep - 1, likelier);
        ranked.truncate(keep);
        ranked.sort_unstable_by(likelier);
        if keep == 1 {
            return ranked[0].1;
        }
        let running_total = |total: &mut f64, (logit, _): &(f64, u32)| {
            *total += ((logit - ranked[0].0) / self.temperature).exp();
            Some(*total)
        };
        let totals: Vec<f64> = ranked.iter().scan(0.0, running_total).collect();
        let last = totals.partition_point(|&total| total < self.top_p * totals[keep - 1]);
        ranked[totals[..last].partition_point(|&total| total <= draw * totals[last])].1
    }
}

/// The continuation of `prompt`, up to one of the model's stop tokens.
pub fn generate(source: &ModelSource, prompt: &str, sampling: &Sampling) -> Result<String> {
    generate_with(source, &RunConfig::default(), prompt, sampling, |_| {
        ControlFlow::Continue(())
    })
}

/// [`generate`] with the model, tokenizer and machine settings of `config`, on one rank.
///
/// Each new piece of text goes to `on_text`, which may break off. No piece splits a character.
pub fn generate_with(
    source: &ModelSource,
    config: &RunConfig,
    prompt: &str,
    sampling: &Sampling,
    on_text: impl FnMut(&str) -> ControlFlow<()> + Send,
) -> Result<String> {
    sampling.check()?;
    config.check_machine()?;
    let source = &source.configured(config)?;
    let missing = || {
        Error::Input("the model has no tokenizer of its own; add --tokenizer bytes, or name a tokenizer.json".into())
    };
    let tokenizer = source.tokenizer().ok_or_else(missing)?;
    tokenizer.check_fits(source.model())?;
    let mut stop_tokens = source.stop_tokens()?;
    stop_tokens.extend(tokenizer.end_of_text(config.data.end_of_text.as_deref())?);
    let mut prompt = match sampling.chat {
        true => tokenizer.encode(&tokenizer.chat_template()?.prompt(prompt)?)?,
        false => [tokenizer.frame()?.0, tokenizer.encode(prompt)?].concat(),
    };
    if prompt.is_empty() {
        // Start as after the end of a document, or of a line.
        prompt = stop_tokens
            .first()
            .map_or_else(|| tokenizer.encode("\n"), |&token| Ok(vec![token]))?;
    }
    memory::check_weights(source.model(), config, 1.0)?;
    let (builder, on_text, known) = (
        source.engine(config),
        Mutex::new(on_text),
        tokenizer.vocab_size()?.max(1),
    );

    let mut texts = launch_threads(1, config.run.threads, |world| {
        let (engine, mut on_text) = (
            builder.build(world)?,
            on_text.lock().unwrap_or_else(PoisonError::into_inner),
        );
        let (mut generation, mut stream) = (
            engine.generation(source.context_len),
            TextStream::after(&tokenizer, &prompt),
        );
        let (mut unread, mut text) = (prompt.clone(), String::new());
        for index in 0..sampling.max_tokens {
            let logits = generation.extend(&unread)?;
            if logits.iter().any(|logit| logit.is_nan()) {
                return Err(Error::Diverged(
                    "the model's logits are not finite; use an earlier checkpoint".into(),
                ));
            }
            // A vocabulary may be padded with ids that have no text.
            let token = sampling.choose(
                &logits[..known],
                Key::new(sampling.seed)
                    .named("sample")
                    .at(index as u64)
                    .uniform(),
            );
            if stop_tokens.contains(&token) {
                break;
            }
            let piece = stream.push(token)?;
            text += &piece;
            if !piece.is_empty() && on_text(&piece).is_break() {
                break;
            }
            unread = vec![token];
        }
        Ok(text)
    })?;
    Ok(texts.swap_remove(0))
}

/// Decodes token by token. A token's text can depend on those before it, and a character can span several.
struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last tokens whose text was given out, then those held back.
    tokens: Vec<u32>,
    given: usize,
}

impl<'a> TextStream<'a> {
    /// More tokens than one character has, so that bytes which never form one are not held back for ever.
    const MOST_HELD: usize = 8;

    fn after(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        let tokens = prompt[prompt.len().saturating_sub(Self::MOST_HELD)..].to_vec();
        Self {
            tokenizer,
            given: tokens.len(),
            tokens,
        }
    }

    fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let (old, new) = (
            self.tokenizer.decode(&self.tokens[..self.given])?,
            self.tokenizer.decode(&self.tokens)?,
        );
        if new.ends_with(char::REPLACEMENT_CHARACTER)
            && self.tokens.len() - self.given < Self::MOST_HELD
        {
            return Ok(String::new());
        }
        let piece = match new.strip_prefix(&old) {
            Some(piece) => piece.to_owned(),
            None => self.tokenizer.decode(&self.tokens[self.given..])?,
        };
        self.tokens.drain(..self.given);
        self.given = self.tokens.len();
        Ok(piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_tempered_and_truncated_distribution() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let counts = |sampling: Sampling| {
            let draws =
                (0..1000).map(|draw| sampling.choose(&logits, (f64::from(draw) + 0.5) / 1000.0));
            draws.fold([0; 4], |mut counts, token| {
                counts[token as usize] += 1;
                counts
            })
        };
        let usual = Sampling::default;
        assert_eq!(counts(usual()), [100, 400, 200, 300]);
        assert_eq!(
            counts(Sampling {
                temperature: 0.0,
                ..usual()
            }),
            [0, 1000, 0, 0]
        );
        assert_eq!(
            counts(Sampling {
                temperature: 0.5,
                ..usual()
            }),
            [33, 533, 134, 300]
        );
        assert_eq!(
            counts(Sampling {
                top_k: Some(2),
                ..usual()
            }),
            [0, 571, 0, 429]
        );
        assert_eq!(
            counts(Sampling {
                top_p: 0.8,
                ..usual()
            }),
            [0, 444, 222, 334]
        );
    }

    #[test]
    fn streamed_pieces_never_split_a_character() {
        let tokenizer = Tokenizer::bytes();
        let mut stream = TextStream::after(&tokenizer, &tokenizer.encode("日本語").unwrap());
        let pieces: Vec<_> = tokenizer
            .encode("é🦀a")
            .unwrap()
            .into_iter()
            .map(|token| stream.push(token).unwrap())
            .collect();
        assert_eq!(pieces, ["", "é", "", "", "", "🦀", "a"]);
    }
}
