//! The continuation of one prompt.

use std::ops::ControlFlow;

use super::decoder::Decoder;
use super::ranks::{OnFirstRank, on_each_rank};
use super::sampling::Sampling;
use crate::{ModelSource, Result, RunConfig};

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
    let source = source.configured(config)?;
    let decoder = Decoder::new(&source, config, sampling.clone())?;
    let prompt = decoder.encode_prompt(prompt)?;

    let on_text = OnFirstRank::new(on_text);
    on_each_rank(&source, config, |engine| {
        let show = |piece: &str| {
            let shown = on_text.with(engine, |on_text| on_text(piece));
            shown.unwrap_or(ControlFlow::Continue(()))
        };
        let mut generation = engine.generation(source.context_len);
        Ok(decoder
            .continue_one(engine, &mut generation, 0, &prompt, show)?
            .text)
    })
}
