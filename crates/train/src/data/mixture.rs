//! Several sources, drawn from by weight.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ashloom_core::{Key, Sample};

use super::{DataSource, SampleOrder};
use crate::{Error, Result};

/// 2^64 over the golden ratio. Its multiples cover the range of `u64` as evenly as any sequence can, so every stretch
/// of a run has very nearly the stated proportions.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// How far a run has read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// Samples drawn in all, which decides the next one's source.
    pub samples: u64,
    /// Samples drawn from each source, by its fingerprint. A source that has left the mixture keeps its entry.
    pub by_source: BTreeMap<String, u64>,
}

#[derive(Clone)]
struct Ingredient {
    data: Arc<dyn DataSource>,
    fingerprint: String,
    share: f64,
    /// The sum of the shares up to this one.
    share_end: f64,
}

#[derive(Clone)]
pub(crate) struct Mixture(Vec<Ingredient>);

impl Mixture {
    /// Each source comes with its name, for messages, and a positive weight.
    pub(crate) fn new(sources: Vec<(String, Arc<dyn DataSource>, f64)>) -> Result<Self> {
        let (total, mut by_fingerprint) = (
            sources.iter().map(|source| source.2).sum::<f64>(),
            BTreeMap::new(),
        );
        for (name, data, weight) in sources {
            if data.count() == 0 {
                return Err(Error::Input(
                    "a data source has no samples; give it at least one".into(),
                ));
            }
            if let Some((other, ..)) =
                by_fingerprint.insert(data.fingerprint(), (name.clone(), data, weight / total))
            {
                return Err(Error::Input(format!(
                    "{other} and {name} hold the same data; keep one, with both weights"
                )));
            }
        }
        // In the order of their fingerprints, so that neither names nor the order in a file change a run.
        let mut share_end = 0.0;
        let ingredient = |(fingerprint, (_, data, share))| {
            share_end += share;
            Ingredient {
                data,
                fingerprint,
                share,
                share_end,
            }
        };
        Ok(Self(by_fingerprint.into_iter().map(ingredient).collect()))
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &dyn DataSource> {
        self.0.iter().map(|ingredient| &*ingredient.data)
    }

    /// Changes when a source or a weight does.
    pub(crate) fn fingerprint(&self) -> String {
        match &self.0[..] {
            [only] => only.fingerprint.clone(),
            all => {
                let parts: Vec<_> = all
                    .iter()
                    .map(|one| format!("{} of {}", one.share as f32, one.fingerprint))
                    .collect();
                parts.join(" + ")
            }
        }
    }

    /// Advances `position` by a global batch, and returns the samples at its `rows`.
    pub(crate) fn draw(
        &self,
        seed: u64,
        position: &mut Position,
        batch: usize,
        rows: Range<usize>,
    ) -> Result<Vec<Sample>> {
        let drawn = |one: &Ingredient| {
            position
                .by_source
                .get(&one.fingerprint)
                .copied()
                .unwrap_or(0)
        };
        let (mut counts, mut samples): (Vec<_>, _) =
            (self.0.iter().map(drawn).collect(), Vec::new());
        let offset = Key::new(seed).named("mixture").bits();
        for row in 0..batch {
            let point =
                offset.wrapping_add((position.samples + row as u64).wrapping_mul(GOLDEN_STEP));
            let chosen = self
                .0
                .partition_point(|one| one.share_end <= point as f64 / 2f64.powi(64))
                .min(self.0.len() - 1);
            if rows.contains(&row) {
                let data = &self.0[chosen].data;
                samples
                    .push(data.sample(SampleOrder::new(seed, data.count()).index(counts[chosen]))?);
            }
            counts[chosen] += 1;
        }
        position.samples += batch as u64;
        position
            .by_source
            .extend(self.0.iter().map(|one| one.fingerprint.clone()).zip(counts));
        Ok(samples)
    }
}
