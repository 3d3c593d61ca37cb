//! A file of fine-tuning examples that are packed into samples of one length, and its reader.
//!
//! The file holds the samples one after another, and then a [`Tally`] as four `u64`. Each of a
//! sample's `seq_len` positions is two `u32`, an input token and its target. All numbers are
//! little-endian. [`super::packer`] writes the file.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use ashloom_core::Sample;
use memmap2::Mmap;
use xxhash_rust::xxh3::Xxh3;

use super::data_source::{DataSource, check_index, fingerprint_windows};
use super::mapped;
use super::split::Split;
use crate::{Error, Result};

/// The bit that is set in the input at an example's first position.
pub(super) const EXAMPLE_START: u32 = 1 << 31;
/// The target of a position that the loss does not cover, like PyTorch's `ignore_index`.
pub(super) const IGNORED_TARGET: u32 = u32::MAX;
const POSITION_BYTES: usize = 8;
const TALLY_BYTES: usize = 32;

/// How the examples fitted into the samples.
#[derive(Default)]
pub(super) struct Tally {
    pub examples: u64,
    /// The examples whose answers reach beyond the sequence length.
    pub truncated: u64,
    /// The examples that have no answer token within the sequence length.
    pub dropped: u64,
    /// The number of samples, which shows whether the file is whole.
    pub samples: u64,
}

impl Tally {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let counts = [self.examples, self.truncated, self.dropped, self.samples];
        counts.map(u64::to_le_bytes).concat()
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let (counts, _) = bytes.as_chunks();
        Self {
            examples: u64::from_le_bytes(counts[0]),
            truncated: u64::from_le_bytes(counts[1]),
            dropped: u64::from_le_bytes(counts[2]),
            samples: u64::from_le_bytes(counts[3]),
        }
    }
}

#[derive(Clone)]
pub(super) struct PackedExamples {
    map: Arc<Mmap>,
    seq_len: usize,
    /// The file's samples that this source serves: all of them, or one split.
    samples: Range<u64>,
}

impl PackedExamples {
    pub(super) fn open(path: &Path, seq_len: usize) -> Result<Self> {
        let map = mapped::map(path)?;
        let sample_bytes = seq_len * POSITION_BYTES;

        if let Some(data_bytes) = map.len().checked_sub(TALLY_BYTES)
            && let samples = Tally::from_bytes(&map[data_bytes..]).samples
            && samples.checked_mul(sample_bytes as u64) == Some(data_bytes as u64)
        {
            return Ok(Self {
                map: Arc::new(map),
                seq_len,
                samples: 0..samples,
            });
        }
        Err(Error::Input(format!(
            "{} in the cache is damaged; delete it",
            path.display()
        )))
    }

    /// A line for the log on how the examples fitted. `name` is what messages call the data.
    pub(super) fn note(&self, name: &str) -> String {
        let Tally {
            examples,
            truncated,
            dropped,
            ..
        } = Tally::from_bytes(&self.map[self.map.len() - TALLY_BYTES..]);
        let has_losses = truncated + dropped > 0;
        let prefix = if has_losses { "warning: " } else { "" };
        format!(
            "{prefix}packed the {examples} examples of {name} into {} samples; {truncated} \
             truncated at {} tokens, {dropped} left out for having no answer within them",
            self.samples.end, self.seq_len
        )
    }

    /// One split of the whole file's samples. An empty split is an error.
    pub(super) fn split(&self, split: Split, name: &str) -> Result<Self> {
        let samples = split.range(self.samples.end);
        if samples.is_empty() {
            let what = split.describe(name);
            let note = self.note(name).replace("warning: ", "");
            let remedy = split.remedy();
            return Err(Error::Input(format!(
                "{what} has no sample ({note}); {remedy} change --seq-len"
            )));
        }
        Ok(Self {
            samples,
            ..self.clone()
        })
    }

    /// The bytes of a range of positions, which count from this split's first sample.
    fn bytes_at(&self, positions: Range<u64>) -> &[u8] {
        let start = self.samples.start as usize * self.seq_len + positions.start as usize;
        let len = (positions.end - positions.start) as usize;
        mapped::window(&self.map, start * POSITION_BYTES, len * POSITION_BYTES)
    }
}

impl DataSource for PackedExamples {
    fn count(&self) -> u64 {
        self.samples.end - self.samples.start
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        check_index(self, index)?;
        let seq_len = self.seq_len as u64;
        let bytes = self.bytes_at(index * seq_len..(index + 1) * seq_len);
        let (words, _) = bytes.as_chunks::<4>();
        let (positions, _) = words.as_chunks::<2>();

        let mut inputs = Vec::with_capacity(self.seq_len);
        let mut targets = Vec::with_capacity(self.seq_len);
        // Each example is a document of its own, which keeps attention from crossing examples.
        let mut documents = Vec::with_capacity(self.seq_len);
        let mut document = 0;
        for (position, &[input, target]) in positions.iter().enumerate() {
            let input = u32::from_le_bytes(input);
            let target = u32::from_le_bytes(target);
            if position > 0 && input & EXAMPLE_START != 0 {
                document += 1;
            }
            inputs.push(input & !EXAMPLE_START);
            targets.push((target != IGNORED_TARGET).then_some(target));
            documents.push(document);
        }

        let mut sample = Sample::new(inputs, targets);
        sample.documents = Some(documents);
        Ok(sample)
    }

    fn fingerprint(&self) -> String {
        let mut hash = Xxh3::new();
        for window in fingerprint_windows(self.count() * self.seq_len as u64) {
            hash.update(self.bytes_at(window));
        }
        format!(
            "{} packed samples with checksum {:016x}",
            self.count(),
            hash.digest()
        )
    }
}
