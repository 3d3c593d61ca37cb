use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Error, Model, Result};

/// One sequence of inputs and targets.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The tokens that the model reads.
    pub inputs: Vec<u32>,
    /// The token to predict at each position, or `None` where the loss is masked.
    pub targets: Vec<Option<u32>>,
    /// The document of each position. Attention and positions start anew wherever it changes.
    pub documents: Option<Vec<u32>>,
    /// Your own values, the same number for each position, read with [`Context::field`](crate::Context::field).
    pub fields: BTreeMap<String, Vec<f32>>,
}

impl Sample {
    /// A sample of one document, with no fields.
    pub fn new(inputs: Vec<u32>, targets: Vec<Option<u32>>) -> Self {
        Self {
            inputs,
            targets,
            documents: None,
            fields: BTreeMap::new(),
        }
    }

    /// Each token but the last as an input, with the next one as its target.
    pub fn next_token(tokens: &[u32]) -> Self {
        let inputs = tokens[..tokens.len().saturating_sub(1)].to_vec();
        Self::new(inputs, tokens.iter().skip(1).copied().map(Some).collect())
    }
}

/// Consecutive samples of a global batch, all of one length.
#[derive(Clone, Debug)]
pub struct Batch {
    samples: Vec<Sample>,
    first_row: usize,
}

impl Batch {
    /// The samples that stand at `first_row` and after in the global batch. Dropout depends on that place.
    pub fn new(samples: Vec<Sample>, first_row: usize) -> Result<Self> {
        let Some(first) = samples.first().filter(|first| !first.inputs.is_empty()) else {
            return Err(Error::Data(
                "a batch needs at least one sample of at least one token".into(),
            ));
        };
        let len = first.inputs.len();
        let fields = |sample: &'_ Sample| -> Vec<_> {
            sample
                .fields
                .iter()
                .map(|(name, values)| (name.clone(), values.len()))
                .collect()
        };
        for (row, sample) in (first_row..).zip(&samples) {
            let lens = [
                sample.inputs.len(),
                sample.targets.len(),
                sample.documents.as_ref().map_or(len, Vec::len),
            ];
            if lens != [len; 3] {
                return Err(Error::Data(format!(
                    "sample {row} of the batch has {lens:?} inputs, targets and documents; all must number {len}"
                )));
            }
            let per_position =
                |values: &Vec<f32>| !values.is_empty() && values.len().is_multiple_of(len);
            if fields(sample) != fields(first) || !sample.fields.values().all(per_position) {
                return Err(Error::Data(format!(
                    "sample {row} of the batch has the fields {:?}; all need the same ones, each a multiple of {len} long",
                    fields(sample)
                )));
            }
        }
        Ok(Self { samples, first_row })
    }

    /// The samples.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// Their places in the global batch.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.samples.len()
    }

    /// The length of each sample.
    pub fn seq_len(&self) -> usize {
        self.samples[0].inputs.len()
    }

    /// The number of unmasked targets.
    pub fn target_count(&self) -> usize {
        self.samples
            .iter()
            .flat_map(|sample| &sample.targets)
            .flatten()
            .count()
    }

    /// Checks that `model` has the batch's tokens and positions.
    #[doc(hidden)]
    pub fn check(&self, model: &Model) -> Result<()> {
        let (vocab, positions) = (model.vocab_size(), model.max_positions());
        if self.seq_len() > positions {
            return Err(Error::Data(format!(
                "a sequence of {} tokens is longer than the model's {positions} positions; use a shorter one",
                self.seq_len()
            )));
        }
        let mut tokens = self
            .samples
            .iter()
            .flat_map(|sample| sample.inputs.iter().chain(sample.targets.iter().flatten()));
        match tokens.find(|&&token| token as usize >= vocab) {
            Some(token) => Err(Error::Data(format!(
                "the data holds token id {token}, outside the model's vocabulary of {vocab}; \
                 use data made with this model's tokenizer"
            ))),
            None => Ok(()),
        }
    }

    /// The position of every token within its document, after `cached` earlier ones.
    pub(crate) fn positions(&self, cached: usize) -> Vec<u32> {
        let indices = (0..self.seq_len() as u32).cycle();
        self.document_starts()
            .into_iter()
            .zip(indices)
            .map(|(start, at)| cached as u32 + at - start)
            .collect()
    }

    /// For each position of each sample, where its document starts.
    pub(crate) fn document_starts(&self) -> Vec<u32> {
        let mut starts = Vec::with_capacity(self.samples.len() * self.seq_len());
        for sample in &self.samples {
            let mut start = 0;
            for at in 0..self.seq_len() {
                if sample
                    .documents
                    .as_ref()
                    .is_some_and(|documents| at > 0 && documents[at] != documents[at - 1])
                {
                    start = at as u32;
                }
                starts.push(start);
            }
        }
        starts
    }
}
