//! Scores multiple-choice questions. The model picks the choice to which it gives the highest log-probability.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use ashloom_parallel::{Job, launch};
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use super::continuations;
use super::examples::ExampleFile;
use super::result::{Choices, Evaluation, Scores};
use crate::data::{Question, QuestionSet};
use crate::progress::Progress;
use crate::{Error, ModelSource, Result, RunConfig, agreement};

/// What the model made of one question.
#[derive(Serialize)]
struct Answer {
    label: usize,
    prediction: usize,
    prediction_norm: usize,
    log_probs: Vec<f64>,
    /// The tokens of the right choice.
    #[serde(skip)]
    tokens: usize,
}

impl Answer {
    fn new(question: &Question, log_probs: Vec<f64>) -> Self {
        let per_character = log_probs.iter().zip(&question.choices);
        let per_character: Vec<f64> = per_character
            .map(|(log_prob, choice)| log_prob / choice.characters as f64)
            .collect();
        Self {
            label: question.label,
            prediction: first_highest(&log_probs),
            prediction_norm: first_highest(&per_character),
            log_probs,
            tokens: question.choices[question.label].targets().len(),
        }
    }
}

pub(super) fn evaluate(
    job: &Job,
    source: &ModelSource,
    config: &RunConfig,
    sets: &[QuestionSet],
    examples: &ExampleFile,
) -> Result<Scores> {
    if config.frozen_model_name().is_some() {
        return Err(Error::Input(
            "multiple-choice questions need no teacher and no reference; leave that setting out"
                .into(),
        ));
    }
    let questions: Vec<&Question> = sets.iter().flat_map(|set| &set.questions).collect();
    let mut hasher = Xxh3::new();
    questions.hash(&mut hasher);
    let checksum = format!("{:016x}", hasher.finish());
    agreement::check_settings(
        job,
        config,
        source,
        serde_json::json!({"questions' checksum": checksum}),
    )?;

    let builder = source.engine(config);
    let mut results = launch(config.parallel.ranks(), config.run.threads, |world| {
        let mut progress =
            Progress::new("question", 0, questions.len() as u64, world.rank() == 0).sparse();
        progress.say(&describe(&questions));
        let engine = builder.build(world)?;
        continuations::log_probs(&engine, &questions, config.run.micro_batch, |done| {
            progress.advance(done as u64, "scoring", false);
        })
    })?;

    let with_log_probs = questions.iter().zip(results.swap_remove(0));
    let answers: Vec<Answer> = with_log_probs
        .map(|(question, log_probs)| Answer::new(question, log_probs))
        .collect();

    let mut sources = BTreeMap::new();
    let mut start = 0;
    for set in sets {
        let of_set = &answers[start..][..set.questions.len()];
        start += of_set.len();
        for (index, answer) in of_set.iter().enumerate() {
            examples.add(index as u64, set.name.as_deref(), answer)?;
        }
        if let Some(name) = &set.name {
            sources.insert(name.clone(), summarize(of_set));
        }
    }
    Ok(Scores {
        total: summarize(&answers),
        sources,
    })
}

fn describe(questions: &[&Question]) -> String {
    let is_truncated =
        |question: &&&Question| question.choices.iter().any(|choice| choice.is_truncated);
    match questions.iter().filter(is_truncated).count() {
        0 => format!(
            "reading the data: {} multiple-choice questions",
            questions.len()
        ),
        truncated => format!(
            "warning: {truncated} of the {} multiple-choice questions lose the start of their context to the sequence length",
            questions.len()
        ),
    }
}

fn summarize(answers: &[Answer]) -> Evaluation {
    let share = |is_right: fn(&&Answer) -> bool| {
        answers.iter().filter(is_right).count() as f64 / answers.len() as f64
    };
    let log_prob: f64 = answers
        .iter()
        .map(|answer| answer.log_probs[answer.label])
        .sum();
    let tokens: usize = answers.iter().map(|answer| answer.tokens).sum();

    let mut evaluation = Evaluation::of_loss(-log_prob / tokens as f64, tokens as u64);
    evaluation.choices = Some(Choices {
        questions: answers.len() as u64,
        accuracy: share(|answer| answer.prediction == answer.label),
        accuracy_norm: share(|answer| answer.prediction_norm == answer.label),
    });
    evaluation
}

/// NumPy's `argmax`, in which the first of equal values wins.
fn first_highest(values: &[f64]) -> usize {
    let mut highest = 0;
    for (index, &value) in values.iter().enumerate() {
        if value > values[highest] {
            highest = index;
        }
    }
    highest
}
