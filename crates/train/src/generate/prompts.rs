//! The continuations of many prompts, in batches.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::path::Path;

use serde_json::Value;

use super::decoder::{Completion, Decoder, Prompt};
use super::ranks::{OnFirstRank, on_each_rank};
use super::sampling::Sampling;
use crate::{Error, ModelSource, Result, RunConfig, text};

const MAX_PROMPTS_BYTES: u64 = 256 << 20;
/// Prompts are sorted by length within this many batches, so results come in order without a long wait.
const BATCHES_SORTED_TOGETHER: usize = 16;

/// Continues each of the `prompts` as [`generate_with`](crate::generate_with) does, up to `config.run.batch` of them at
/// a time.
///
/// `on_completion` gets each prompt's index and its completion, in order, and may break off. Of several processes, only
/// the first gets any. Each prompt has random draws of its own, which do not depend on the batch size.
///
/// # Errors
/// [`Error::Input`] if `config.run.batch` is 0, or if `sampling` or a prompt is refused.
/// [`Error::Engine`] if the layout does not suit the model, or if its weights cannot be read. The
/// failure of one of several ranks comes inside [`Error::Rank`].
///
/// # Example
/// ```no_run
/// # use std::ops::ControlFlow;
/// # use ashloom_train::{ModelSource, RunConfig, Sampling, generate_each};
/// # fn example(source: &ModelSource, config: &RunConfig) -> ashloom_train::Result<()> {
/// let prompts = ["Once upon a time", "The capital of France is"];
/// generate_each(source, config, &prompts, &Sampling::default(), |index, completion| {
///     println!("{}{}", prompts[index], completion.text);
///     ControlFlow::Continue(())
/// })?;
/// # Ok(()) }
/// ```
pub fn generate_each(
    source: &ModelSource,
    config: &RunConfig,
    prompts: &[impl AsRef<str>],
    sampling: &Sampling,
    on_completion: impl FnMut(usize, &Completion) -> ControlFlow<()> + Send,
) -> Result<()> {
    let batch_size = config.run.batch;
    if batch_size == 0 {
        return Err(Error::Input(
            "run.batch (--batch) is 0; give at least 1".into(),
        ));
    }
    let source = source.configured(config)?;
    let decoder = Decoder::new(&source, config, sampling.clone())?;
    let encode = |prompt: &str| decoder.encode_prompt(prompt);
    let encoded = prompts
        .iter()
        .map(|prompt| encode(prompt.as_ref()))
        .collect::<Result<Vec<_>>>()?;
    let prompts: Vec<_> = (0..)
        .zip(&encoded)
        .map(|(number, tokens)| Prompt { number, tokens })
        .collect();

    let batching = Batching {
        size: batch_size,
        // A program's own model may read its prompt in both directions, and so needs all of it at once.
        spread: if source.model().has_own_code() {
            0
        } else {
            sampling.max_tokens
        },
        window: source.context_len,
    };
    let on_completion = OnFirstRank::new(on_completion);
    on_each_rank(&source, config, |engine| {
        for block in prompts.chunks(batch_size.saturating_mul(BATCHES_SORTED_TOGETHER)) {
            let mut results = Vec::new();
            for batch in batching.batches(block) {
                let mut generation = engine.generation(batching.window);
                let completions = decoder.continue_each(engine, &mut generation, &batch, |_| {
                    ControlFlow::Continue(())
                })?;
                results.extend(
                    batch
                        .iter()
                        .map(|prompt| prompt.number as usize)
                        .zip(completions),
                );
            }
            results.sort_by_key(|(index, _)| *index);

            let breaks_off = on_completion.with(engine, |on_completion| {
                results
                    .iter()
                    .any(|(index, completion)| on_completion(*index, completion).is_break())
            });
            if engine.any_rank("whether to go on", [breaks_off == Some(true)])? == [true] {
                break;
            }
        }
        Ok(())
    })
}

struct Batching {
    /// The most prompts in a batch.
    size: usize,
    /// The most tokens by which their lengths may differ. The difference is read a token at a time, which is slow.
    spread: usize,
    /// The most tokens that the model sees.
    window: usize,
}

impl Batching {
    fn batches<'a>(&self, prompts: &[Prompt<'a>]) -> Vec<Vec<Prompt<'a>>> {
        let mut sorted = prompts.to_vec();
        sorted.sort_by_key(|prompt| prompt.tokens.len());

        let mut batches: Vec<Vec<Prompt>> = Vec::new();
        for prompt in sorted {
            match batches.last_mut() {
                Some(batch) if self.has_room(batch, prompt.tokens.len()) => batch.push(prompt),
                _ => batches.push(vec![prompt]),
            }
        }
        batches
    }

    /// Whether a prompt of `len` tokens can join a `batch` of prompts that are no longer.
    fn has_room(&self, batch: &[Prompt], len: usize) -> bool {
        // Of a prompt beyond the window, the model would see less if it read that a token at a time.
        let spread = if len > self.window { 0 } else { self.spread };
        batch.len() < self.size && len - batch[0].tokens.len() <= spread
    }
}

/// The prompts in a file, or on standard input if `path` is `-`: one in each line that is not blank. If the file's name or
/// its first line says JSON, each line must be an object with a `prompt`.
pub fn read_prompts(path: &Path) -> Result<Vec<String>> {
    let remedy = "divide the prompts among several commands";
    let (text, origin) = if path == Path::new("-") {
        let mut bytes = Vec::new();
        let mut input = io::stdin().take(MAX_PROMPTS_BYTES + 1);
        input
            .read_to_end(&mut bytes)
            .map_err(Error::unreadable(path))?;
        if bytes.len() as u64 > MAX_PROMPTS_BYTES {
            let limit = MAX_PROMPTS_BYTES >> 20;
            return Err(Error::Input(format!(
                "standard input is larger than the limit of {limit} MiB; {remedy}"
            )));
        }
        (
            text::decode(bytes, "standard input")?,
            "standard input".to_owned(),
        )
    } else {
        (
            text::read(path, MAX_PROMPTS_BYTES, remedy)?,
            path.display().to_string(),
        )
    };

    let lines: Vec<(u64, &str)> = (1..)
        .zip(text.split(['\n', '\r']))
        .filter(|(_, line)| !line.trim().is_empty())
        .collect();
    let Some((_, first)) = lines.first() else {
        return Err(Error::Input(format!(
            "{origin} has no prompts; give one in each line"
        )));
    };
    let record_in = |line: &str| {
        serde_json::from_str::<Value>(line)
            .ok()
            .filter(Value::is_object)
    };
    let is_named_as_json = path
        .extension()
        .is_some_and(|extension| extension == "json" || extension == "jsonl");
    if !is_named_as_json && !first.starts_with("{\"") && record_in(first).is_none() {
        return Ok(lines.into_iter().map(|(_, line)| line.to_owned()).collect());
    }

    let mut prompts = Vec::new();
    for (number, line) in lines {
        let record = record_in(line).unwrap_or_default();
        let Some(prompt) = record["prompt"].as_str() else {
            return Err(Error::Input(format!(
                r#"{origin}, line {number}, is no JSON object with a text as `prompt`; write each line as {{"prompt": "..."}}"#
            )));
        };
        prompts.push(prompt.to_owned());
    }
    Ok(prompts)
}
