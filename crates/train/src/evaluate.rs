//! A model's loss on data, without training.

use ashloom_core::Sample;
use ashloom_parallel::{Engine, Job, launch};
use serde::Serialize;

use crate::data::{Data, DataSource};
use crate::run::Progress;
use crate::{Error, ModelSource, Result, RunConfig, agreement, memory};

/// A model's score on some data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss per target, in nats.
    pub loss: f64,
    /// `e` to the power of the loss.
    pub perplexity: f64,
    /// The number of targets.
    pub tokens: u64,
}

impl Evaluation {
    fn of(loss: f64, tokens: u64) -> Self {
        Self {
            loss,
            perplexity: loss.exp(),
            tokens,
        }
    }

    /// The score on the targets of all `parts` together.
    pub(crate) fn pooled(parts: &[Self]) -> Self {
        let tokens = parts.iter().map(|part| part.tokens).sum();
        let parts = parts.iter().filter(|part| part.tokens > 0);
        Self::of(
            parts
                .map(|part| part.loss * (part.tokens as f64 / tokens as f64))
                .reduce(|a, b| a + b)
                .unwrap_or(f64::NAN),
            tokens,
        )
    }
}

/// Scores every whole sample of `config`'s data, under its layout, showing progress on standard error.
///
/// The batch size only sets how many samples are scored at a time, and is rounded up to suit the layout.
pub fn evaluate(source: &ModelSource, config: &RunConfig) -> Result<Evaluation> {
    let mut config = config.clone();
    let (job, _) = config.join_job()?;
    evaluate_in(job, source, config).inspect_err(|_| job.fail())
}

fn evaluate_in(job: &Job, source: &ModelSource, mut config: RunConfig) -> Result<Evaluation> {
    let source = source.configured(&config)?;
    config.parallel.check(source.model())?;
    let unit = (config.parallel.dp * config.parallel.pp)
        .saturating_mul(config.run.micro_batch.unwrap_or(1).max(1));
    config.run.batch = config
        .run
        .batch
        .checked_next_multiple_of(unit)
        .unwrap_or(usize::MAX);
    config
        .run
        .seq_len
        .get_or_insert(source.context_len.min(1024));
    let shape = (config.run.batch, config.check_shape(source.model())?);
    let builder = source.engine(&config);
    builder.check()?;
    memory::check_weights(
        source.model(),
        &config,
        if config.parallel.zero == 3 {
            1.0
        } else {
            config.parallel.dp as f64
        },
    )?;
    (config.data.validation, config.eval.set) = (0.0, Vec::new());
    let data = Data::open(&config, &source, None, job.index() == 0)?;
    agreement::check(job, &config, &source, &data, serde_json::Value::Null)?;
    let Data {
        train: data, notes, ..
    } = data;
    let batches_of = |data: &dyn DataSource| data.count().div_ceil(shape.0 as u64);

    let results = launch(config.parallel.ranks(), config.run.threads, |world| {
        let mut progress = Progress::new(
            "batch",
            0,
            data.sources().map(batches_of).sum(),
            world.rank() == 0,
        )
        .sparse();
        notes.iter().for_each(|note| progress.say(note));
        let (engine, mut done, mut scores) = (builder.build(world)?, 0, Vec::new());
        for data in data.sources() {
            let advance = |batches, loss| {
                drop(progress.advance(done + batches, &format!("loss {loss:.4}"), false))
            };
            scores.push(score(&engine, data, u64::MAX, 0, shape, advance)?);
            done += batches_of(data);
        }
        Ok::<_, Error>(Evaluation::pooled(&scores))
    })?;
    Ok(results[0])
}

/// Scores `most` samples spread evenly over `data`, or all. `advance` is told the batches done and the loss so far.
pub(crate) fn score(
    engine: &Engine,
    data: &dyn DataSource,
    most: u64,
    step: u64,
    (batch, micro_batch): (usize, usize),
    mut advance: impl FnMut(u64, f64),
) -> Result<Evaluation> {
    let count = data.count().min(most);
    let sample = |number: u64| -> Result<Sample, Error> {
        let mut sample = data.sample(
            (u128::from(number.min(count - 1)) * u128::from(data.count()) / u128::from(count))
                as u64,
        )?;
        // The last batch is filled up with samples that do not count.
        if number >= count {
            sample.targets.fill(None);
        }
        Ok(sample)
    };
    let (mut sum, mut tokens) = (0.0, 0);
    for done in 0..count.div_ceil(batch as u64) {
        let micro_batches = engine.micro_batches(batch, micro_batch, |row| {
            sample(done * batch as u64 + row as u64)
        })?;
        let losses = engine.evaluate(step, &micro_batches)?;
        (sum, tokens) = (
            sum + losses.loss * losses.targets as f64,
            tokens + losses.targets,
        );
        advance(done + 1, sum / tokens as f64);
    }
    Ok(Evaluation::of(sum / tokens as f64, tokens))
}
