//! A model's score on data, without training.
//!
//! Text, examples and pairs are scored as the samples that training would see (`samples`). Multiple-choice records
//! have a way of their own (`questions`).

mod continuations;
mod examples;
mod questions;
mod result;
mod samples;

use std::collections::BTreeMap;
use std::path::Path;

use ashloom_parallel::{FrozenModel, Job, launch};

use examples::ExampleFile;
pub use result::{Choices, Evaluation, Preferences, Scores};
pub(crate) use samples::{BatchSizes, Score, score};
use samples::{batch_multiple, target_bytes};

use crate::config::DpoSection;
use crate::data::{Data, DataSource, Watch, read_questions};
use crate::objective::Choice;
use crate::progress::{Progress, say};
use crate::reading::Reading;
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer, agreement, memory};

/// The default sequence length is the model's context length, up to this.
const MAX_DEFAULT_SEQ_LEN: usize = 1024;

/// Scores every whole sample of `config`'s data, under its layout, showing progress on standard
/// error.
///
/// The batch size only sets how many samples are scored at a time. It is rounded up to suit the
/// layout, and lowered if the data has fewer samples.
///
/// Pairs of answers are scored by DPO. A checkpoint of a DPO run has that run's reference and `beta`. Records
/// of `context`, `choices` and `label` are scored as lm-evaluation-harness does it.
pub fn evaluate(source: &ModelSource, config: &RunConfig) -> Result<Evaluation> {
    evaluate_against(source, None, config)
}

/// [`evaluate`] with a frozen model, if one is given: the reference for pairs of answers, and otherwise a teacher.
///
/// # Errors
/// [`Error::Input`] if a setting or the data is wrong. [`Error::Engine`] if the layout does not
/// suit a model, or if weights cannot be read. The failure of one of several ranks comes inside
/// [`Error::Rank`].
///
/// # Example
/// ```no_run
/// # use ashloom_train::{ModelSource, RunConfig, evaluate_against};
/// # fn example(tuned: &ModelSource, reference: &ModelSource) -> ashloom_train::Result<()> {
/// let mut config = RunConfig::default();
/// config.data.paths = vec!["pairs.jsonl".into()];
/// let evaluation = evaluate_against(tuned, Some(reference), &config)?;
/// if let Some(preferences) = evaluation.preferences {
///     println!("accuracy: {}", preferences.accuracy);
/// }
/// # Ok(()) }
/// ```
pub fn evaluate_against(
    source: &ModelSource,
    frozen: Option<&ModelSource>,
    config: &RunConfig,
) -> Result<Evaluation> {
    Ok(evaluate_in_detail(source, frozen, config, None)?.total)
}

/// [`evaluate_against`], which also scores each named source, and writes each example's score to the file `examples`.
pub fn evaluate_in_detail(
    source: &ModelSource,
    frozen: Option<&ModelSource>,
    config: &RunConfig,
    examples: Option<&Path>,
) -> Result<Scores> {
    let mut config = config.clone();
    let (job, _) = config.join_job()?;
    evaluate_in(job, source, frozen, config, examples).inspect_err(|_| job.fail())
}

fn evaluate_in(
    job: &Job,
    source: &ModelSource,
    frozen: Option<&ModelSource>,
    config: RunConfig,
    examples: Option<&Path>,
) -> Result<Scores> {
    let own_tokenizer = source.tokenizer();
    let source = source.configured(&config)?;
    if let Some(warning) = warn_of_other_tokenizer(own_tokenizer, source.tokenizer())?
        && job.index() == 0
    {
        say(&warning);
    }
    config.parallel.check(source.model())?;
    let (of_samples, sizes) = settings_for_samples(&source, &config)?;

    for model in [&source].into_iter().chain(frozen) {
        model.check_base(config.checkpoint.memory_budget, Some(job))?;
    }
    source.engine(&config).check()?;
    memory::check_weights(source.model(), &Default::default(), &config)?;
    let examples = ExampleFile::create(examples, &config, job)?;

    let scores = match read_questions(&config, &source)? {
        Some(sets) => questions::evaluate(job, &source, &config, &sets, &examples)?,
        None => evaluate_samples(job, &source, frozen.cloned(), of_samples, sizes, &examples)?,
    };
    if !scores.total.loss.is_finite() {
        return Err(Error::Diverged(format!(
            "the loss is {}, so the weights or what they compute are not finite; evaluate an \
             earlier checkpoint",
            scores.total.loss
        )));
    }
    examples.finish()?;
    Ok(scores)
}

/// `config` with a sequence length and a batch that suit the model and the layout, and with no data held out.
fn settings_for_samples(
    source: &ModelSource,
    config: &RunConfig,
) -> Result<(RunConfig, BatchSizes)> {
    let mut config = config.clone();
    config.data.validation = 0.0;
    config.eval.paths.clear();
    config.eval.set.clear();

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
        micro_batch: config.check_shape(source.model())?,
    };
    Ok((config, sizes))
}

fn evaluate_samples(
    job: &Job,
    source: &ModelSource,
    mut frozen: Option<ModelSource>,
    mut config: RunConfig,
    sizes: BatchSizes,
    examples: &ExampleFile,
) -> Result<Scores> {
    let watch = Watch::shown(job.index() == 0);
    let mut data = Data::open(&config, source, None, Reading::Current, &watch)?;
    let other_settings = serde_json::json!({"file of examples": examples.is_wanted()});
    agreement::check(job, &config, source, &data, other_settings)?;

    if data.holds_pairs {
        data.notes
            .extend(follow_dpo_run(source, frozen.is_some(), &mut config)?);
    } else if source.stated_reference().is_some() && config.frozen_model_name().is_none() {
        // The run's own reference means nothing on other data.
        frozen = None;
    }
    let choice = Choice::new(source, &config, data.holds_pairs, None, frozen)?;
    let builder = choice.apply(
        source
            .engine(&config)
            .frozen_model(FrozenModel::FirstWeightsOfCheckpoint),
    );
    builder.check()?;

    let batches_in = |samples: &dyn DataSource| samples.count().div_ceil(sizes.batch as u64);
    let total_batches = data.train.sources().map(batches_in).sum();
    let tokenizer = source.tokenizer();

    let mut results = launch(config.parallel.ranks(), config.run.threads, |world| {
        let mut progress = Progress::new("batch", 0, total_batches, world.rank() == 0).sparse();
        for note in &data.notes {
            progress.say(note);
        }
        let engine = builder.build(world)?;

        let mut scores = Vec::new();
        let mut earlier_batches = 0;
        for (samples, name) in data.train.sources().zip(data.train.names()) {
            let on_batch = |batches: u64, loss: f64| {
                progress.advance(earlier_batches + batches, &format!("loss {loss:.4}"), false);
            };
            let sizes = sizes.shrunk_to(samples.count(), &config.parallel);
            scores.push(score(&engine, samples, u64::MAX, 0, sizes, on_batch)?);
            earlier_batches += batches_in(samples);
            examples.add_samples(
                &engine,
                samples,
                name,
                sizes.micro_batch,
                tokenizer.as_ref(),
            )?;
        }
        Ok::<_, Error>(scores)
    })?;

    let mut scores = results.swap_remove(0);
    let mut sources = BTreeMap::new();
    for ((score, samples), name) in scores
        .iter_mut()
        .zip(data.train.sources())
        .zip(data.train.names())
    {
        if let Some(tokenizer) = &tokenizer
            && choice.objective.is_none()
            && tokenizer.has_decoder()?
        {
            score.bytes = target_bytes(samples, tokenizer)?;
        }
        if let Some(name) = name {
            sources.insert(name.to_owned(), score.evaluation(choice.is_dpo));
        }
    }
    Ok(Scores {
        total: Score::pooled(&scores).evaluation(choice.is_dpo),
        sources,
    })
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
