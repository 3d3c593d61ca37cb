//! Samples and batches, on the host.
//!
//! [`Batch::new`] checks that all samples have one length and the same fields. The code that turns
//! a batch into tensors relies on that check, and indexes samples freely.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Error, Result};

/// One sequence of inputs and targets.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The tokens that the model reads.
    pub inputs: Vec<u32>,
    /// The token to predict at each position, or `None` where the loss is masked.
    pub targets: Vec<Option<u32>>,
    /// The document of each position. Attention and positions start anew wherever the document changes.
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
        let targets = tokens.iter().skip(1).copied().map(Some).collect();
        Self::new(inputs, targets)
    }

    /// The target of the token `ahead` positions after `position`, if that token is of the same document.
    pub(crate) fn target_ahead(&self, position: usize, ahead: usize) -> Option<u32> {
        let later = position.checked_add(ahead)?;
        let target = *self.targets.get(later)?;
        match &self.documents {
            Some(documents)
                if documents[position..later]
                    .iter()
                    .any(|&id| id != documents[later]) =>
            {
                None
            }
            _ => target,
        }
    }

    /// Whether any target is unmasked.
    #[doc(hidden)]
    pub fn is_scored(&self) -> bool {
        self.targets.iter().any(Option::is_some)
    }

    /// The number of positions up to the last target. Those after it affect no loss, so they count
    /// as padding.
    #[doc(hidden)]
    pub fn len_without_padding(&self) -> usize {
        let last_target = self.targets.iter().rposition(Option::is_some);
        last_target.map_or(0, |position| position + 1)
    }

    /// Checks that this sample, at `row` of the global batch, is shaped like its batch's `first`.
    fn check_like(&self, first: &Self, row: usize) -> Result<()> {
        let len = first.inputs.len();
        let documents_len = self.documents.as_ref().map_or(len, Vec::len);
        let lens = [self.inputs.len(), self.targets.len(), documents_len];
        if lens != [len; 3] {
            return Err(Error::Data(format!(
                "sample {row} of the batch has {lens:?} inputs, targets and documents; \
                 all must number {len}"
            )));
        }

        let fields = self.field_lens();
        let covers_all_positions = fields
            .iter()
            .all(|&(_, values)| values > 0 && values.is_multiple_of(len));
        if fields != first.field_lens() || !covers_all_positions {
            return Err(Error::Data(format!(
                "sample {row} of the batch has the fields {fields:?}; \
                 all need the same ones, each a multiple of {len} long"
            )));
        }
        Ok(())
    }

    /// The name and the length of each field.
    fn field_lens(&self) -> Vec<(&str, usize)> {
        self.fields
            .iter()
            .map(|(name, values)| (name.as_str(), values.len()))
            .collect()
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
        for (row, sample) in (first_row..).zip(&samples) {
            sample.check_like(first, row)?;
        }
        Ok(Self { samples, first_row })
    }

    /// One sequence of `tokens` with no targets, to look at what a model makes of it.
    ///
    /// # Errors
    /// [`Error::Data`] if `tokens` is empty.
    ///
    /// # Example
    /// ```
    /// # use ashloom_core::Batch;
    /// let batch = Batch::of_tokens(&[5, 6, 7])?;
    /// assert_eq!(batch.samples().len(), 1);
    /// # Ok::<_, ashloom_core::Error>(())
    /// ```
    pub fn of_tokens(tokens: &[u32]) -> Result<Self> {
        Self::new(
            vec![Sample::new(tokens.to_vec(), vec![None; tokens.len()])],
            0,
        )
    }

    /// The samples.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// The samples' places in the global batch.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.samples.len()
    }

    /// The length of each sample.
    pub fn seq_len(&self) -> usize {
        self.samples[0].inputs.len()
    }

    /// The number of unmasked targets.
    pub fn target_count(&self) -> usize {
        self.targets(0..self.seq_len(), 0).flatten().count()
    }

    /// The target `ahead` of each token at `positions`, `[batch, positions]` flattened.
    pub(crate) fn targets(
        &self,
        positions: Range<usize>,
        ahead: usize,
    ) -> impl Iterator<Item = Option<u32>> {
        self.samples.iter().flat_map(move |sample| {
            positions
                .clone()
                .map(move |position| sample.target_ahead(position, ahead))
        })
    }

    /// Each token's position within its document, `[batch, seq]` flattened, when `cached_len`
    /// tokens came before the batch.
    pub(crate) fn positions(&self, cached_len: usize) -> Vec<u32> {
        let indices = (0..self.seq_len() as u32).cycle();
        self.document_starts()
            .into_iter()
            .zip(indices)
            .map(|(start, index)| cached_len as u32 + index - start)
            .collect()
    }

    /// The index at which each token's document starts, `[batch, seq]` flattened.
    pub(crate) fn document_starts(&self) -> Vec<u32> {
        let mut starts = Vec::with_capacity(self.samples.len() * self.seq_len());
        for sample in &self.samples {
            let mut start = 0;
            for index in 0..self.seq_len() {
                if let Some(documents) = &sample.documents
                    && index > 0
                    && documents[index] != documents[index - 1]
                {
                    start = index as u32;
                }
                starts.push(start);
            }
        }
        starts
    }
}
