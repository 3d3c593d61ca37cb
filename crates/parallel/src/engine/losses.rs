//! The loss and the model's other terms, summed over all ranks.

use std::collections::BTreeMap;

use ashloom_core::engine::{Counts, Divisor, Term};

use crate::Result;
use crate::comm::Group;

/// The loss and the model's named terms over a global batch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Losses {
    /// The mean loss of the unmasked targets, without auxiliary terms; zero if there are none.
    pub loss: f64,
    /// The number of unmasked targets.
    pub targets: u64,
    /// The number of input tokens.
    pub tokens: u64,
    /// Auxiliary loss terms, unweighted, and metrics.
    pub terms: BTreeMap<String, f64>,
}

/// The contributions to one term so far. Ranks exchange JSON, which has no NaN, so floats are held as their bits.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Total {
    sum_bits: u64,
    /// The sum of the contributions' own counts.
    count_bits: u64,
    /// Which kind of divisor the term has. An own count is in `count_bits`.
    divisor: Divisor,
}

impl Total {
    fn new(sum: f64, divisor: Divisor) -> Self {
        let (count, divisor) = match divisor {
            Divisor::Own(count) => (count, Divisor::Own(0.0)),
            other => (0.0, other),
        };
        Self {
            sum_bits: sum.to_bits(),
            count_bits: count.to_bits(),
            divisor,
        }
    }

    fn sum(self) -> f64 {
        f64::from_bits(self.sum_bits)
    }

    fn count(self) -> f64 {
        f64::from_bits(self.count_bits)
    }

    fn add_to(self, totals: &mut BTreeMap<String, Self>, name: String) {
        let total = totals.entry(name).or_insert(Self {
            divisor: self.divisor,
            sum_bits: 0,
            count_bits: 0,
        });
        total.sum_bits = (total.sum() + self.sum()).to_bits();
        total.count_bits = (total.count() + self.count()).to_bits();
    }
}

impl Losses {
    /// `sums` holds the value of each of this rank's `terms`.
    pub(super) fn total(
        world: &Group,
        terms: Vec<Term>,
        sums: &[f32],
        counts: Counts,
    ) -> Result<Self> {
        let mut own = BTreeMap::new();
        for (term, &sum) in terms.into_iter().zip(sums) {
            Total::new(sum.into(), term.divisor).add_to(&mut own, term.name);
        }
        let mut global = BTreeMap::new();
        for (name, total) in world.exchange("the loss", own)?.into_iter().flatten() {
            total.add_to(&mut global, name);
        }

        let mut terms = BTreeMap::new();
        for (name, total) in global {
            let mean = match total.divisor {
                Divisor::Global(per) => total.sum() * counts.reciprocal(per),
                Divisor::Own(_) => total.sum() / total.count(),
                Divisor::Check if total.sum() == 0.0 => continue,
                Divisor::Check => return Err(ashloom_core::Error::Model(name).into()),
            };
            terms.insert(name, mean);
        }
        let loss = terms.remove(Term::LOSS).unwrap_or(0.0);
        Ok(Self {
            loss,
            targets: counts.targets,
            tokens: counts.tokens,
            terms,
        })
    }
}
