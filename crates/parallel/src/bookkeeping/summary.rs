//! Sums the loss, the model's other terms and the squared gradient norm over all ranks, at once.
//!
//! Ranks add plain lists of numbers, so they must agree on which term stands where. But a stage knows
//! only its own terms, and a model may report a new one in any step. So all ranks keep one table of
//! names. A rank that meets a term outside it says so in the list, and only then do the ranks exchange
//! their names, make a new table and add again.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ashloom_core::engine::{Counts, Divisor, Term};
use ashloom_core::host;

use super::losses::Losses;
use super::norm::Squares;
use super::sum::Sum;
use crate::comm::Group;
use crate::error::Result;
use crate::lock::lock;

/// Each term's name and kind of divisor. The count in a `Divisor::Own` is zero here.
type TermTable = BTreeMap<String, Divisor>;

/// The contributions to one term.
#[derive(Clone)]
struct Total {
    /// One sum, or one for each expert.
    sums: Vec<Sum>,
    /// The sum of the contributions' own counts, for a term that is divided by those.
    count: Sum,
    /// How many contributions there are. A term with none is not reported.
    contributions: f64,
}

impl Total {
    fn zero(divisor: Divisor, is_exact: bool) -> Self {
        let len = match divisor {
            Divisor::ExpertLoad { experts, .. } => experts,
            _ => 1,
        };
        Self {
            sums: vec![Sum::zero(is_exact); len],
            count: Sum::zero(is_exact),
            contributions: 0.0,
        }
    }
}

/// What one rank adds, or the sum over all ranks.
struct Totals {
    is_exact: bool,
    squared_norm: Sum,
    terms: BTreeMap<String, Total>,
}

/// A step's numbers, the same on all ranks.
pub(crate) struct Summary {
    pub losses: Losses,
    pub gradient_norm: f64,
}

pub(crate) struct Summarizer {
    is_exact: bool,
    /// The same on all ranks.
    table: Mutex<TermTable>,
}

impl Summarizer {
    pub(crate) fn new(is_exact: bool) -> Self {
        Self {
            is_exact,
            table: Mutex::default(),
        }
    }

    /// Reads this rank's `terms` and `squares` from its device, and sums them over `world`.
    pub(crate) fn summarize(
        &self,
        world: &Group,
        terms: Vec<Term>,
        squares: Squares,
        counts: Counts,
    ) -> Result<Summary> {
        // The read would never return if ranks had started different collectives.
        world.transport().compare_calls()?;
        // Each read makes a GPU run dry, so there is only this one.
        let unread = terms
            .iter()
            .map(|term| term.sum.clone())
            .chain(squares.unread());
        let values = host::read_all(unread.collect())?;
        let term_len = terms.iter().map(|term| term.sum.dims()[0]).sum();
        let (mut term_values, partial_squares) = values.split_at(term_len);

        let mut own = Totals {
            is_exact: self.is_exact,
            squared_norm: squares
                .total(partial_squares)
                .unwrap_or(Sum::zero(self.is_exact)),
            terms: BTreeMap::new(),
        };
        let mut own_table = TermTable::new();
        for term in terms {
            let values;
            (values, term_values) = term_values.split_at(term.sum.dims()[0]);
            let (divisor, count) = match term.divisor {
                Divisor::Own(count) => (Divisor::Own(0.0), count),
                other => (other, 0.0),
            };
            let total = own
                .terms
                .entry(term.name.clone())
                .or_insert_with(|| Total::zero(divisor, self.is_exact));
            for (sum, &value) in total.sums.iter_mut().zip(values) {
                sum.add(value.into());
            }
            total.count.add(count);
            total.contributions += 1.0;
            own_table.entry(term.name).or_insert(divisor);
        }

        let mut table = lock(&self.table);
        let mut is_table_enough = own_table
            .iter()
            .all(|(name, divisor)| table.get(name) == Some(divisor));
        loop {
            if let Some(global) = own.all_reduce(world, &table, is_table_enough)? {
                return global.into_summary(&table, counts);
            }
            *table = agree_on_table(world, &own_table)?;
            is_table_enough = true;
        }
    }
}

/// The terms of all ranks. Where ranks give one name different divisors, the first rank's counts.
fn agree_on_table(world: &Group, own_table: &TermTable) -> Result<TermTable> {
    let tables = world.exchange("the names of the loss terms", own_table.clone())?;
    let mut table = TermTable::new();
    for (name, divisor) in tables.into_iter().flatten() {
        table.entry(name).or_insert(divisor);
    }
    Ok(table)
}

impl Totals {
    /// The sum over all ranks; `None` on all of them if `table` is not enough for any.
    fn all_reduce(
        &self,
        world: &Group,
        table: &TermTable,
        is_table_enough: bool,
    ) -> Result<Option<Self>> {
        let mut numbers = vec![f64::from(!is_table_enough)];
        self.squared_norm.encode(&mut numbers);
        for (name, &divisor) in table {
            let zero = Total::zero(divisor, self.is_exact);
            // Every rank must give as many numbers, also one whose term is of another kind than the table's.
            let own = self
                .terms
                .get(name)
                .filter(|total| total.sums.len() == zero.sums.len());
            let total = own.unwrap_or(&zero);
            numbers.push(total.contributions);
            for sum in [&total.count].into_iter().chain(&total.sums) {
                sum.encode(&mut numbers);
            }
        }

        let mut sums = world.all_reduce_numbers("the loss", &numbers)?.into_iter();
        let ranks_with_new_terms = sums.next().unwrap_or(0.0);
        if ranks_with_new_terms > 0.0 {
            return Ok(None);
        }

        let mut global = Self {
            is_exact: self.is_exact,
            squared_norm: Sum::decode(self.is_exact, &mut sums),
            terms: BTreeMap::new(),
        };
        for (name, &divisor) in table {
            let mut total = Total::zero(divisor, self.is_exact);
            total.contributions = sums.next().unwrap_or(0.0);
            for sum in [&mut total.count].into_iter().chain(&mut total.sums) {
                *sum = Sum::decode(self.is_exact, &mut sums);
            }
            if total.contributions > 0.0 {
                global.terms.insert(name.clone(), total);
            }
        }
        Ok(Some(global))
    }

    /// Divides each term by its count. A check that has failed becomes the step's error.
    fn into_summary(self, table: &TermTable, counts: Counts) -> Result<Summary> {
        let mut means = BTreeMap::new();
        let mut expert_load: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
        for (name, total) in self.terms {
            let sum = total.sums[0].value();
            let mean = match table[&name] {
                Divisor::Global(per) => sum * counts.reciprocal(per),
                Divisor::Own(_) => sum / total.count.value(),
                Divisor::ExpertLoad { part, .. } => {
                    // The embedding is part 0.
                    let of_block = expert_load.entry(part.saturating_sub(1)).or_default();
                    of_block.extend(total.sums.iter().map(|tokens| tokens.value() as u64));
                    continue;
                }
                Divisor::Check if sum == 0.0 => continue,
                Divisor::Check => return Err(ashloom_core::Error::Model(name).into()),
            };
            means.insert(name, mean);
        }

        let loss = means.remove(Term::LOSS).unwrap_or(0.0);
        let mut losses = Losses {
            loss,
            count: match table.get(Term::LOSS) {
                Some(&Divisor::Global(per)) => counts.of(per),
                _ => counts.targets,
            },
            targets: counts.targets,
            tokens: counts.tokens,
            terms: means,
            expert_load,
        };
        losses.add_load_metrics();
        Ok(Summary {
            losses,
            gradient_norm: self.squared_norm.value().sqrt(),
        })
    }
}
