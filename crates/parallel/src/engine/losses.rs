use std::collections::BTreeMap;

use ashloom_core::Per;
use ashloom_core::engine::host;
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

/// A sum, and its own count unless a global one divides it.
type Totals<T> = BTreeMap<String, (T, T, Option<Per>)>;

impl Losses {
    pub(super) fn total(world: &Group, terms: Vec<Term>, counts: Counts) -> Result<Self> {
        let add = |totals: &mut Totals<f64>, name, sum: f64, count: f64, per| {
            let total = totals.entry(name).or_insert((0.0, 0.0, per));
            (total.0, total.1) = (total.0 + sum, total.1 + count);
        };
        let (mut own, mut global) = (Totals::new(), Totals::new());
        let sums = host::read_all(terms.iter().map(|term| term.sum.clone()).collect());
        for (Term { name, divisor, .. }, sum) in terms.into_iter().zip(sums.into_iter().map(f64::from)) {
            match divisor {
                Divisor::Global(per) => add(&mut own, name, sum, 0.0, Some(per)),
                Divisor::Own(count) => add(&mut own, name, sum, count, None),
            }
        }
        let own: Totals<u64> =
            own.into_iter().map(|(name, (sum, count, per))| (name, (sum.to_bits(), count.to_bits(), per))).collect();
        for (name, (sum, count, per)) in world.exchange("the loss", own)?.into_iter().flatten() {
            add(&mut global, name, f64::from_bits(sum), f64::from_bits(count), per);
        }
        let mean =
            |(sum, count, per): (f64, f64, Option<Per>)| per.map_or(sum / count, |per| sum * counts.reciprocal(per));
        let mut terms: BTreeMap<_, _> = global.into_iter().map(|(name, total)| (name, mean(total))).collect();
        Ok(Self {
            loss: terms.remove(Term::LOSS).unwrap_or(0.0),
            targets: counts.targets,
            tokens: counts.tokens,
            terms,
        })
    }
}
