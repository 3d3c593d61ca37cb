//! Several sources, drawn from by weight. Megatron calls this a blended dataset.
//!
//! Each source owns a part of the interval `[0, 1)` as long as its share. The run's `n`th sample
//! has a point in that interval, and comes from the source that owns the point. Within a source,
//! samples follow that source's own [`SampleOrder`], so each source goes through its own epochs.
//!
//! A draw depends only on the seed and the [`Position`]. Every rank therefore makes the same
//! choices without communication, and a checkpoint needs nothing but the position.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ashloom_core::{Key, Sample};

use super::data_source::DataSource;
use super::order::SampleOrder;
use crate::{Error, Result};

/// 2^64 over the golden ratio. Its multiples cover the range of `u64` as evenly as any sequence
/// can, so every stretch of a run has very nearly the stated proportions.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// How far a run has read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// The number of samples drawn in all, which decides the next sample's source.
    pub samples: u64,
    /// The number of samples drawn from each source, by its fingerprint. A source that has left the
    /// mixture keeps its entry.
    pub by_source: BTreeMap<String, u64>,
}

/// A source to put in a mixture.
pub(super) struct WeightedSource {
    /// What messages call the source.
    pub label: String,
    pub name: Option<String>,
    pub data: Arc<dyn DataSource>,
    /// Positive, and relative to the other sources' weights.
    pub weight: f64,
}

#[derive(Clone)]
struct Component {
    label: String,
    name: Option<String>,
    data: Arc<dyn DataSource>,
    fingerprint: String,
    /// The source's weight over the sum of all weights.
    share: f64,
    /// The sum of the shares up to and including this one.
    cumulative_share: f64,
}

#[derive(Clone)]
pub(crate) struct Mixture {
    /// In the order of their fingerprints, so that renaming or reordering the sources in a
    /// configuration does not change a run.
    components: Vec<Component>,
}

impl Mixture {
    pub(super) fn new(sources: Vec<WeightedSource>) -> Result<Self> {
        let total_weight: f64 = sources.iter().map(|source| source.weight).sum();

        let mut by_fingerprint = BTreeMap::new();
        for source in sources {
            if source.data.count() == 0 {
                return Err(Error::Input(
                    "a data source has no samples; give it at least one".into(),
                ));
            }
            // A position counts by fingerprint, so it could not tell two equal sources apart.
            let label = source.label.clone();
            if let Some(other) = by_fingerprint.insert(source.data.fingerprint(), source) {
                return Err(Error::Input(format!(
                    "{} and {label} hold the same data; keep one, with both weights",
                    other.label
                )));
            }
        }

        let mut components = Vec::new();
        let mut cumulative_share = 0.0;
        for (fingerprint, source) in by_fingerprint {
            let share = source.weight / total_weight;
            cumulative_share += share;
            components.push(Component {
                label: source.label,
                name: source.name,
                data: source.data,
                fingerprint,
                share,
                cumulative_share,
            });
        }
        Ok(Self { components })
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &dyn DataSource> {
        self.components.iter().map(|component| &*component.data)
    }

    /// The name of each of the [`Mixture::sources`], if it has one.
    pub(crate) fn names(&self) -> impl Iterator<Item = Option<&str>> {
        self.components
            .iter()
            .map(|component| component.name.as_deref())
    }

    /// The samples that were drawn up to `position`, over the number that all sources have together.
    pub(crate) fn epochs_at(&self, position: &Position) -> f64 {
        position.samples as f64 / self.epoch_len()
    }

    /// The number of samples that all sources have together.
    pub(crate) fn epoch_len(&self) -> f64 {
        self.sources().map(|source| source.count() as f64).sum()
    }

    /// The samples that were drawn up to `position` from the sources that are in the mixture now.
    pub(crate) fn drawn_at(&self, position: &Position) -> u64 {
        let counts = self
            .components
            .iter()
            .filter_map(|component| position.by_source.get(&component.fingerprint));
        counts.sum()
    }

    /// What messages call each of the [`Mixture::sources`], and its share of the samples.
    pub(crate) fn shares(&self) -> impl Iterator<Item = (&str, f64)> {
        self.components
            .iter()
            .map(|component| (component.label.as_str(), component.share))
    }

    /// A text that changes when a source or a weight does.
    pub(crate) fn fingerprint(&self) -> String {
        if let [only] = &self.components[..] {
            return only.fingerprint.clone();
        }
        let parts: Vec<_> = self
            .components
            .iter()
            .map(|component| format!("{} of {}", component.share as f32, component.fingerprint))
            .collect();
        parts.join(" + ")
    }

    /// Advances `position` by one global batch, and returns the samples in that batch's `rows`.
    pub(crate) fn draw(
        &self,
        seed: u64,
        position: &mut Position,
        global_batch: usize,
        rows: Range<usize>,
    ) -> Result<Vec<Sample>> {
        let mut drawn_counts = Vec::new();
        for component in &self.components {
            let count = position.by_source.get(&component.fingerprint);
            drawn_counts.push(count.copied().unwrap_or(0));
        }

        // The rows of other ranks are counted too, but not read.
        let offset = Key::new(seed).named("mixture").bits();
        let mut samples = Vec::new();
        for row in 0..global_batch {
            let chosen = self.choose(offset, position.samples + row as u64);
            if rows.contains(&row) {
                let data = &self.components[chosen].data;
                let index = SampleOrder::new(seed, data.count()).index(drawn_counts[chosen]);
                samples.push(data.sample(index)?);
            }
            drawn_counts[chosen] += 1;
        }

        position.samples += global_batch as u64;
        for (component, count) in self.components.iter().zip(drawn_counts) {
            position
                .by_source
                .insert(component.fingerprint.clone(), count);
        }
        Ok(samples)
    }

    /// The index of the component that the run's sample number `sample` comes from.
    fn choose(&self, offset: u64, sample: u64) -> usize {
        let bits = offset.wrapping_add(sample.wrapping_mul(GOLDEN_STEP));
        let point = bits as f64 / 2f64.powi(64);
        let owner = self
            .components
            .partition_point(|component| component.cumulative_share <= point);
        // Rounding can put the point at or beyond the last cumulative share.
        owner.min(self.components.len() - 1)
    }
}
