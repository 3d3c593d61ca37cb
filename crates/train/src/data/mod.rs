//! What a model is trained on.

mod batches;
mod cache;
mod documents;
mod examples;
mod files;
mod mapped;
mod megatron;
mod meter;
mod mixture;
mod opener;
mod order;
mod packed;
mod partial;
mod prefetch;
mod prepare;
mod records;
mod sets;
mod token_file;
mod tokens;

use std::ops::Range;
use std::sync::Arc;

use ashloom_core::Sample;
pub(crate) use mixture::{Mixture, Position};
use opener::Opener;
pub use order::SampleOrder;
pub(crate) use prefetch::Prefetcher;
pub use prepare::{Preparation, Prepared, prepare};
pub(crate) use sets::{Data, OwnData};

use crate::{Error, ModelSource, Result, RunConfig};

/// Numbered samples. Ranks ask for them in any order, so a number must always give the same sample.
pub trait DataSource: Send + Sync {
    /// How many there are; at least one.
    fn count(&self) -> u64;

    /// The sample at an `index` below [`DataSource::count`]. All must have the run's sequence length.
    fn sample(&self, index: u64) -> Result<Sample>;

    /// A short text that changes when the data does, so that a resume on other data is noticed.
    fn fingerprint(&self) -> String;
}

/// All of the files in `data.paths`, as samples for the model of `source`. For a training loop of your own.
pub fn open(source: &ModelSource, config: &RunConfig) -> Result<Arc<dyn DataSource>> {
    let source = &source.configured(config)?;
    config.check_seq_len(source.model())?;
    let mut opener = Opener {
        config,
        source,
        is_shown: true,
        notes: Vec::new(),
    };
    let data = opener
        .open(&config.data.paths, None, "the data")?
        .part(Part::AllBut(0.0), "the data")?;
    opener.notes.iter().for_each(|note| crate::run::say(note));
    Ok(data)
}

/// One side of the cut that holds out a fraction from the end.
#[derive(Clone, Copy)]
enum Part {
    AllBut(f64),
    Last(f64),
}

impl Part {
    fn of(self, count: u64) -> Range<u64> {
        let cut = |fraction: f64| count - (count as f64 * fraction.clamp(0.0, 1.0)).round() as u64;
        match self {
            Self::AllBut(fraction) => 0..cut(fraction),
            Self::Last(fraction) => cut(fraction)..count,
        }
    }

    /// What a message calls this part of the data called `name`, and the start of the remedy if it is too small.
    fn describe(self, name: &str) -> (String, &'static str) {
        match self {
            Self::AllBut(0.0) => (name.into(), "give more data or"),
            Self::AllBut(_) => (
                format!("{name} left for training"),
                "give more data, lower data.validation or",
            ),
            Self::Last(_) => (
                name.replacen("the", "the held-out", 1),
                "raise data.validation, set it to 0, or",
            ),
        }
    }
}

/// The windows of `count` tokens that a fingerprint reads: 256 evenly spread ones, and so all of a small corpus.
fn probes(count: u64) -> impl Iterator<Item = Range<u64>> {
    const LEN: u64 = 8192;
    let stride = (count / 256).max(LEN);
    let starts = (0..count.div_ceil(stride))
        .map(move |probe| probe * stride)
        .chain([count.saturating_sub(LEN)]);
    starts.map(move |start| start..count.min(start + LEN))
}

fn check_index(data: &impl DataSource, index: u64) -> Result<()> {
    if index < data.count() {
        return Ok(());
    }
    Err(Error::Input(format!(
        "there is no sample {index}; the data has {}",
        data.count()
    )))
}
