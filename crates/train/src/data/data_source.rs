//! The interface between data and the trainer, and what its implementations here share.

use std::ops::Range;

use ashloom_core::Sample;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result};

/// Numbered samples, like a map-style `Dataset` in PyTorch.
///
/// Ranks ask for samples in any order, so an index must always give the same sample.
#[doc(alias = "Dataset")]
pub trait DataSource: Send + Sync {
    /// The number of samples, which must be at least one.
    #[doc(alias = "len")]
    fn count(&self) -> u64;

    /// The sample at an `index` below [`DataSource::count`]. Every sample must have the run's
    /// sequence length.
    fn sample(&self, index: u64) -> Result<Sample>;

    /// A short text that changes when the data does, so that a resume on other data is noticed.
    fn fingerprint(&self) -> String;
}

/// Samples in memory.
impl DataSource for Vec<Sample> {
    fn count(&self) -> u64 {
        self.len() as u64
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        check_index(self, index)?;
        Ok(self[index as usize].clone())
    }

    fn fingerprint(&self) -> String {
        let mut hasher = Xxh3::new();
        for sample in self {
            let targets = sample
                .targets
                .iter()
                .map(|target| target.unwrap_or(u32::MAX));
            let documents = sample.documents.iter().flatten().copied();
            let fields = sample
                .fields
                .values()
                .flatten()
                .map(|value| value.to_bits());
            for word in sample
                .inputs
                .iter()
                .copied()
                .chain(targets)
                .chain(documents)
                .chain(fields)
            {
                hasher.update(&word.to_le_bytes());
            }
        }
        format!("{} samples, {:016x}", self.len(), hasher.digest())
    }
}

pub(super) fn check_index(data: &impl DataSource, index: u64) -> Result<()> {
    if index < data.count() {
        return Ok(());
    }
    Err(Error::Input(format!(
        "there is no sample {index}; the data has {}",
        data.count()
    )))
}

/// The windows of a corpus that its fingerprint hashes: about 256 evenly spread ones, and the last.
///
/// The windows cover all of a small corpus, and a large corpus still opens at once.
pub(super) fn fingerprint_windows(token_count: u64) -> impl Iterator<Item = Range<u64>> {
    const WINDOWS: u64 = 256;
    const WINDOW_LEN: u64 = 8192;

    let stride = (token_count / WINDOWS).max(WINDOW_LEN);
    let spread_starts = (0..token_count.div_ceil(stride)).map(move |window| window * stride);
    let last_start = token_count.saturating_sub(WINDOW_LEN);
    spread_starts
        .chain([last_start])
        .map(move |start| start..token_count.min(start + WINDOW_LEN))
}
