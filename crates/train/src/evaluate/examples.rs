//! The file of `eval --examples`: a line of JSON for each example, with its score.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use ashloom_core::engine::Guess;
use ashloom_core::{Batch, Sample};
use ashloom_parallel::{Engine, Job};
use serde::{Deserialize, Serialize};

use crate::data::{DataSource, PartialFile};
use crate::outputs::{Guard, starts_with};
use crate::{Result, RunConfig, Tokenizer};

/// How every such file starts.
const START: &str = r#"{"example":0,"source":"#;

/// It takes its name only when all is scored.
pub(super) struct ExampleFile {
    is_wanted: bool,
    /// In the first process of a job.
    file: Option<Mutex<PartialFile>>,
}

/// The score of one document of a sample: a stretch of text, a fine-tuning example, or one answer of a pair.
#[derive(Serialize, Deserialize)]
struct DocumentScore {
    /// The mean cross-entropy, or `None` if that is not finite.
    loss: Option<f64>,
    tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

impl ExampleFile {
    /// Without a `path`, nothing is scored and nothing is written.
    pub(super) fn create(path: Option<&Path>, config: &RunConfig, job: &Job) -> Result<Self> {
        let mut file = None;
        if let Some(path) = path.filter(|_| job.index() == 0) {
            let inputs = config
                .data_paths()
                .into_iter()
                .map(|path| path.clone().into());
            Guard::new(inputs).check_file(path, "--examples", starts_with(path, START))?;
            file = Some(Mutex::new(PartialFile::create(path.into())?));
        }
        Ok(Self {
            is_wanted: path.is_some(),
            file,
        })
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// `example` counts from 0 within its `source`.
    pub(super) fn add(
        &self,
        example: u64,
        source: Option<&str>,
        score: impl Serialize,
    ) -> Result<()> {
        #[derive(Serialize)]
        struct Line<'a, T> {
            example: u64,
            source: Option<&'a str>,
            #[serde(flatten)]
            score: T,
        }

        let Some(file) = &self.file else {
            return Ok(());
        };
        let line = serde_json::to_string(&Line {
            example,
            source,
            score,
        })
        .unwrap_or_default()
            + "\n";
        file.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .write(line.as_bytes())
    }

    /// Adds each document of each sample of `data`, in a pass of its own over the data. Collective.
    pub(super) fn add_samples(
        &self,
        engine: &Engine,
        data: &dyn DataSource,
        source: Option<&str>,
        micro_batch: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<()> {
        if !self.is_wanted {
            return Ok(());
        }
        let batch = micro_batch * engine.layout().dp;
        let own_rows = engine.rows(batch);

        let mut example = 0;
        for first in (0..data.count()).step_by(batch) {
            // Ranks that are past the end of the data run its last sample, and ask nothing about it.
            let mut samples = Vec::new();
            for index in own_rows.clone().map(|row| first + row as u64) {
                let mut sample = data.sample(index.min(data.count() - 1))?;
                if index >= data.count() {
                    sample.targets.fill(None);
                }
                samples.push(sample);
            }
            let scores = score_documents(engine, samples, tokenizer)?;

            // Tensor- and context-parallel ranks have the same rows, and the same scores for them.
            let mut of_all_ranks = engine.exchange("sharing scores", (own_rows.start, scores))?;
            of_all_ranks.retain(|(_, scores)| !scores.is_empty());
            of_all_ranks.dedup_by_key(|(first_row, _)| *first_row);
            for score in of_all_ranks.into_iter().flat_map(|(_, scores)| scores) {
                if engine.rank() == 0 {
                    self.add(example, source, score)?;
                }
                example += 1;
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        match self.file {
            Some(file) => file
                .into_inner()
                .unwrap_or_else(PoisonError::into_inner)
                .commit(),
            None => Ok(()),
        }
    }
}

/// The documents that have targets. Only the last stage of a pipeline gives any.
fn score_documents(
    engine: &Engine,
    samples: Vec<Sample>,
    tokenizer: Option<&Tokenizer>,
) -> Result<Vec<DocumentScore>> {
    let batch = Batch::new(samples, 0)?;
    let targets = batch.samples().iter().flat_map(|sample| &sample.targets);
    let guesses = targets.enumerate().filter_map(|(position, &target)| {
        Some(Guess {
            position,
            token: target?,
        })
    });
    let Some(log_probs) = engine.log_probs(&batch, &guesses.collect::<Vec<_>>(), None)? else {
        return Ok(Vec::new());
    };

    let mut log_probs = log_probs.into_iter().map(f64::from);
    let mut scores = Vec::new();
    for sample in batch.samples() {
        let document_at = |&position: &usize| {
            sample
                .documents
                .as_ref()
                .map(|documents| documents[position])
        };
        let positions: Vec<usize> = (0..sample.len_without_padding()).collect();
        for document in positions.chunk_by(|a, b| document_at(a) == document_at(b)) {
            let span = document[0]..document[0] + document.len();
            let targets = &sample.targets[span.clone()];
            let tokens = targets.iter().flatten().count();
            if tokens == 0 {
                continue;
            }

            let mut ids = sample.inputs[span].to_vec();
            ids.extend(targets[targets.len() - 1]);
            let loss = -log_probs.by_ref().take(tokens).sum::<f64>() / tokens as f64;
            scores.push(DocumentScore {
                loss: loss.is_finite().then_some(loss),
                tokens,
                text: tokenizer
                    .map(|tokenizer| tokenizer.decode(&ids))
                    .transpose()?,
            });
        }
    }
    Ok(scores)
}
