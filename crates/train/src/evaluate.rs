//! A model's loss on data, without training.
//!
//! Every rank must run the same number of micro-batches, so the last batch is padded with samples
//! whose targets are all masked. The loss is a mean over targets, and so depends on the batch size
//! and the layout only by rounding.

use std::collections::BTreeMap;

use ashloom_core::Sample;
use ashloom_parallel::{Engine, FrozenModel, Job, Layout, Losses, launch};
use serde::Serialize;

use crate::config::DpoSection;
use crate::data::{Data, DataSource, Watch, trim_pairs};
use crate::objective::{Choice, metric};
use crate::progress::Progress;
use crate::reading::Reading;
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer, agreement, memory};

/// The default sequence length is the model's context length, up to this.
const MAX_DEFAULT_SEQ_LEN: usize = 1024;

/// A model's score on some data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss per target, in nats. On pairs of answers it is DPO's, per pair.
    pub loss: f64,
    /// `e` to the power of the loss.
    pub perplexity: f64,
    /// The number of targets.
    pub tokens: u64,
    /// On pairs of answers, how the model's preferences have moved from its reference's.
    #[serde(flatten)]
    pub preferences: Option<Preferences>,
}

/// DPO's metrics, each a mean over the pairs. An answer's reward is `dpo.beta` times how much the model has raised
/// its log-probability above the reference's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Preferences {
    /// The number of pairs.
    pub pairs: u64,
    /// The share of pairs whose chosen answer has the higher reward.
    pub accuracy: f64,
    /// The chosen answer's reward less the rejected one's.
    pub margin: f64,
    /// The chosen answer's reward.
    pub chosen_reward: f64,
    /// The rejected answer's reward.
    pub rejected_reward: f64,
}

/// Sums over some batches. Each batch counts by what its loss is a mean over.
#[derive(Clone, Default)]
pub(crate) struct Score {
    count: u64,
    targets: u64,
    loss_sum: f64,
    term_sums: BTreeMap<String, f64>,
}

impl Score {
    fn of(losses: Losses) -> Self {
        let weight = losses.count as f64;
        Self {
            count: losses.count,
            targets: losses.targets,
            loss_sum: losses.loss * weight,
            term_sums: losses
                .terms
                .into_iter()
                .map(|(name, mean)| (name, mean * weight))
                .collect(),
        }
    }

    fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.targets += other.targets;
        self.loss_sum += other.loss_sum;
        for (name, sum) in &other.term_sums {
            *self.term_sums.entry(name.clone()).or_default() += sum;
        }
    }

    /// The score on all `parts` together.
    pub(crate) fn pooled(parts: &[Self]) -> Self {
        let mut total = Self::default();
        for part in parts {
            total.add(part);
        }
        total
    }

    /// NaN without targets.
    pub(crate) fn loss(&self) -> f64 {
        self.loss_sum / self.count as f64
    }

    pub(crate) fn term_means(&self) -> BTreeMap<&str, f64> {
        let sums = self.term_sums.iter();
        sums.map(|(name, sum)| (name.as_str(), sum / self.count as f64))
            .collect()
    }

    fn evaluation(&self, is_dpo: bool) -> Evaluation {
        let means = self.term_means();
        let preferences = is_dpo.then(|| Preferences {
            pairs: self.count,
            accuracy: means[metric::ACCURACY],
            margin: means[metric::MARGIN],
            chosen_reward: means[metric::CHOSEN_REWARD],
            rejected_reward: means[metric::REJECTED_REWARD],
        });
        Evaluation {
            loss: self.loss(),
            perplexity: self.loss().exp(),
            tokens: self.targets,
            preferences,
        }
    }
}

/// How many samples are scored at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BatchSizes {
    /// Samples per batch, over all ranks.
    pub batch: usize,
    /// Samples per forward pass on a rank.
    pub micro_batch: usize,
}

impl BatchSizes {
    /// Shrinks a batch that is larger than all the `samples`, since padding costs as much to score
    /// as data does. The layout can still divide the smaller batch.
    fn shrunk_to(self, samples: u64, layout: &Layout) -> Self {
        if samples >= self.batch as u64 {
            return self;
        }
        let samples = (samples as usize).max(1);
        let micro_batch = self.micro_batch.min(samples);
        let padded = samples.next_multiple_of(batch_multiple(layout, micro_batch));
        if padded < self.batch {
            Self {
                batch: padded,
                micro_batch,
            }
        } else {
            self
        }
    }
}

/// Any multiple of this gives each data-parallel rank whole rounds of `pp` micro-batches, which
/// every pipeline schedule accepts.
fn batch_multiple(layout: &Layout, micro_batch: usize) -> usize {
    (layout.dp * layout.pp).saturating_mul(micro_batch)
}

/// Scores every whole sample of `config`'s data, under its layout, showing progress on standard
/// error.
///
/// The batch size only sets how many samples are scored at a time. It is rounded up to suit the
/// layout, and lowered if the data has fewer samples.
///
/// Pairs of answers are scored by DPO. A checkpoint of a DPO run has that run's reference and `beta`.
pub fn evaluate(source: &ModelSource, config: &RunConfig) -> Result<Evaluation> {
    evaluate_against(source, None, config)
}

/// [`evaluate`] with a frozen model, if one is given: the reference for pairs of answers, and otherwise a teacher.
pub fn evaluate_against(
    source: &ModelSource,
    frozen: Option<&ModelSource>,
    config: &RunConfig,
) -> Result<Evaluation> {
    let mut config = config.clone();
    let (job, _) = config.join_job()?;
    evaluate_in(job, source, frozen, config).inspect_err(|_| job.fail())
}

fn evaluate_in(
    job: &Job,
    source: &ModelSource,
    frozen: Option<&ModelSource>,
    mut config: RunConfig,
) -> Result<Evaluation> {
    let own_tokenizer = source.tokenizer();
    let source = source.configured(&config)?;
    let tokenizer_warning = warn_of_other_tokenizer(own_tokenizer, source.tokenizer())?;
    let model = source.model();
    config.parallel.check(model)?;

    // A batch that overflows here is refused by `check_shape`.
    let run = &mut config.run;
    let multiple = batch_multiple(&config.parallel, run.micro_batch.unwrap_or(1).max(1));
    run.batch = run
        .batch
        .checked_next_multiple_of(multiple)
        .unwrap_or(usize::MAX);
    run.seq_len
        .get_or_insert(source.context_len.min(MAX_DEFAULT_SEQ_LEN));
    let sizes = BatchSizes {
        batch: config.run.batch,
        micro_batch: config.check_shape(model)?,
    };

    let budget = config.checkpoint.memory_budget;
    for model in [&source].into_iter().chain(frozen) {
        model.check_base(budget, Some(job))?;
    }
    let builder = source.engine(&config);
    builder.check()?;
    memory::check_weights(model, &config)?;

    // All the data is scored, so none is held out.
    config.data.validation = 0.0;
    config.eval.paths.clear();
    config.eval.set.clear();
    let watch = Watch::shown(job.index() == 0);
    let mut data = Data::open(&config, &source, None, Reading::Current, &watch)?;
    data.notes.extend(tokenizer_warning);
    agreement::check(job, &config, &source, &data, serde_json::Value::Null)?;

    let mut frozen = frozen.cloned();
    if data.holds_pairs {
        data.notes
            .extend(follow_dpo_run(&source, frozen.is_some(), &mut config)?);
    } else if source.stated_reference().is_some() && config.frozen_model_name().is_none() {
        // The run's own reference means nothing on other data.
        frozen = None;
    }
    let choice = Choice::new(&source, &config, data.holds_pairs, None, frozen)?;
    let builder = choice.apply(builder.frozen_model(FrozenModel::FirstWeightsOfCheckpoint));
    builder.check()?;

    let batches_in = |samples: &dyn DataSource| samples.count().div_ceil(sizes.batch as u64);
    let total_batches = data.train.sources().map(batches_in).sum();

    let results = launch(config.parallel.ranks(), config.run.threads, |world| {
        let mut progress = Progress::new("batch", 0, total_batches, world.rank() == 0).sparse();
        for note in &data.notes {
            progress.say(note);
        }
        let engine = builder.build(world)?;

        let mut scores = Vec::new();
        let mut earlier_batches = 0;
        for samples in data.train.sources() {
            let on_batch = |batches: u64, loss: f64| {
                progress.advance(earlier_batches + batches, &format!("loss {loss:.4}"), false);
            };
            let sizes = sizes.shrunk_to(samples.count(), &config.parallel);
            scores.push(score(&engine, samples, u64::MAX, 0, sizes, on_batch)?);
            earlier_batches += batches_in(samples);
        }
        Ok::<_, Error>(Score::pooled(&scores).evaluation(choice.is_dpo))
    })?;

    let scores = results[0];
    if !scores.loss.is_finite() {
        return Err(Error::Diverged(format!(
            "the loss is {}, so the weights or what they compute are not finite; evaluate an \
             earlier checkpoint",
            scores.loss
        )));
    }
    Ok(scores)
}

/// Takes `beta` from the DPO run that made `source`, and requires that run's reference. Returns a warning if the model
/// has neither such a run nor a reference.
fn follow_dpo_run(
    source: &ModelSource,
    has_reference: bool,
    config: &mut RunConfig,
) -> Result<Option<String>> {
    let Some(of_run) = &source.dpo else {
        let warning = "warning: the model is no checkpoint of a DPO run, so it is its own reference and every reward is 0; \
                       name another with --set dpo.reference=MODEL";
        return Ok((!has_reference).then(|| warning.into()));
    };

    if config.dpo.beta == DpoSection::default().beta {
        config.dpo.beta = of_run.beta;
    }
    match &of_run.reference {
        Some(reference) if !has_reference => Err(Error::Input(format!(
            "the model was tuned against {reference}, which is not at hand; say where that is with --set \
             dpo.reference=MODEL, or give it to `evaluate_against`"
        ))),
        _ => Ok(None),
    }
}

fn warn_of_other_tokenizer(
    own: Option<Tokenizer>,
    used: Option<Tokenizer>,
) -> Result<Option<String>> {
    let (Some(own), Some(used)) = (own, used) else {
        return Ok(None);
    };
    if used.has_ids_of(&own)? {
        return Ok(None);
    }
    let warning = "warning: the model was trained with another tokenizer, whose ids stand for other \
                   text; leave out --tokenizer to use the model's own";
    Ok(Some(warning.into()))
}

/// Scores all of `data`, or `max_samples` samples spread evenly over it if it has more.
///
/// After each batch, `on_batch` gets the number of batches done and the mean loss so far.
pub(crate) fn score(
    engine: &Engine,
    data: &dyn DataSource,
    max_samples: u64,
    step: u64,
    sizes: BatchSizes,
    mut on_batch: impl FnMut(u64, f64),
) -> Result<Score> {
    let count = data.count().min(max_samples);
    let batch = sizes.batch as u64;

    let mut total = Score::default();
    for batch_index in 0..count.div_ceil(batch) {
        let first = batch_index * batch;
        let sample_at = |row: usize| spread_sample(data, first + row as u64, count);
        let micro_batches = engine.micro_batches(sizes.batch, sizes.micro_batch, sample_at)?;

        let losses = engine.evaluate(step, &trim_pairs(micro_batches, engine)?)?;
        total.add(&Score::of(losses));
        on_batch(batch_index + 1, total.loss());
    }
    Ok(total)
}

/// Sample `number` of `count` that are spread evenly over `data`. A number from `count` on gives
/// padding: the last sample with all its targets masked.
fn spread_sample(data: &dyn DataSource, number: u64, count: u64) -> Result<Sample> {
    let clamped = number.min(count - 1);
    let index = u128::from(clamped) * u128::from(data.count()) / u128::from(count);

    let mut sample = data.sample(index as u64)?;
    if number >= count {
        sample.targets.fill(None);
    }
    Ok(sample)
}

#[test]
fn a_batch_larger_than_the_data_shrinks_to_one_that_the_layout_divides() {
    let sizes = |batch, micro_batch| BatchSizes { batch, micro_batch };
    let one_rank = Layout::default();
    assert_eq!(sizes(100_000, 50).shrunk_to(12, &one_rank), sizes(12, 12));
    assert_eq!(sizes(100_000, 5).shrunk_to(12, &one_rank), sizes(15, 5));
    assert_eq!(sizes(12, 4).shrunk_to(100, &one_rank), sizes(12, 4));

    let six_ranks = Layout::new(3, 1, 2);
    assert_eq!(sizes(60_000, 1).shrunk_to(13, &six_ranks), sizes(18, 1));
    assert_eq!(sizes(18, 3).shrunk_to(13, &six_ranks), sizes(18, 3));
}
