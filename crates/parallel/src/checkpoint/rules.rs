//! Who writes what under a layout, which every rank works out alike.

use ashloom_core::{Model, Param};
use ashloom_store::SplitRule;

use crate::layout::Coordinates;
use crate::pipeline::Stages;
use crate::{Layout, Result, tensor};

/// Replicas divide the writing of a parameter from this many values on.
const WORTH_DIVIDING: usize = 16 << 10;

/// How one parameter, and its optimizer state, are cut in a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SplitRules {
    /// For the weights, and for state of the same shape.
    pub per_value: SplitRule,
    /// For state of any other shape.
    pub whole: SplitRule,
}

impl Layout {
    /// For each of the model's parameters, how ranks in this layout write it: each value once, by one of its holders.
    pub fn split_rules(&self, model: &Model) -> Result<Vec<SplitRules>> {
        self.check(model)?;
        let stages = Stages::new(self, model)?;
        let rules = |param: &Param| {
            let whole = SplitRule::whole(self.rank_at(Coordinates {
                stage: stages.holders(param)[0],
                dp: 0,
                tp: 0,
            }));
            let in_parts = tensor::cut_of(self, param).map_or(whole, |(dim, axis)| {
                let parts = tensor::parts(self, axis);
                whole.in_parts(dim, axis.width(), parts, self.tp / parts)
            });
            let shares = if self.shards() == 1 && param.count() >= WORTH_DIVIDING {
                self.dp
            } else {
                self.shards()
            };
            SplitRules {
                per_value: in_parts.in_shares(shares, self.tp),
                whole,
            }
        };
        Ok(model.params().iter().map(rules).collect())
    }
}
