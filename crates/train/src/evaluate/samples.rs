//! The loss on the samples of a data source.
//!
//! Every rank must run the same number of micro-batches, so the last batch is padded with samples
//! whose targets are all masked. The loss is a mean over targets, and so depends on the batch size
//! and the layout only by rounding.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use ashloom_core::Sample;
use ashloom_parallel::{Engine, Layout, Losses};

use super::result::{Evaluation, Preferences};
use crate::data::{DataSource, trim_pairs};
use crate::objective::metric;
use crate::{Result, Tokenizer};

/// Sums over some batches. Each batch counts by what its loss is a mean over.
#[derive(Clone, Default)]
pub(crate) struct Score {
    count: u64,
    targets: u64,
    /// The bytes of the targets' text, or 0 if they were not counted.
    pub bytes: u64,
    loss_sum: f64,
    term_sums: BTreeMap<String, f64>,
}

impl Score {
    fn of(losses: Losses) -> Self {
        let weight = losses.count as f64;
        Self {
            count: losses.count,
            targets: losses.targets,
            bytes: 0,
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
        self.bytes += other.bytes;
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

    pub(super) fn evaluation(&self, is_dpo: bool) -> Evaluation {
        let means = self.term_means();
        let mut evaluation = Evaluation::of_loss(self.loss(), self.targets);
        evaluation.preferences = is_dpo.then(|| Preferences {
            pairs: self.count,
            accuracy: means[metric::ACCURACY],
            margin: means[metric::MARGIN],
            chosen_reward: means[metric::CHOSEN_REWARD],
            rejected_reward: means[metric::REJECTED_REWARD],
        });
        if self.bytes > 0 {
            evaluation.bits_per_byte = Some(self.loss_sum / LN_2 / self.bytes as f64);
        }
        evaluation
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
    pub(super) fn shrunk_to(self, samples: u64, layout: &Layout) -> Self {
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
pub(super) fn batch_multiple(layout: &Layout, micro_batch: usize) -> usize {
    (layout.dp * layout.pp).saturating_mul(micro_batch)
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

/// The bytes of text that all targets of `data` stand for.
pub(super) fn target_bytes(data: &dyn DataSource, tokenizer: &Tokenizer) -> Result<u64> {
    let mut counts: BTreeMap<u32, u64> = BTreeMap::new();
    for index in 0..data.count() {
        for token in data.sample(index)?.targets.into_iter().flatten() {
            *counts.entry(token).or_default() += 1;
        }
    }

    let mut bytes = 0;
    for (token, count) in counts {
        bytes += count * tokenizer.byte_len(token)? as u64;
    }
    Ok(bytes)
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
