//! Who writes what under a layout, which every rank works out alike.

use ashloom_core::{Model, Param};
use ashloom_store::SplitRule;

use crate::error::Result;
use crate::layout::{Coordinates, Layout};
use crate::plan::{Placement, Stages};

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
        let rules = |param| SplitRules::of(param, self, stages.using(param));
        Ok(model.params().iter().map(rules).collect())
    }
}

impl SplitRules {
    /// A rule is the parameter's placement on its first holder, and the strides from there.
    fn of(param: &Param, layout: &Layout, stages: &[usize]) -> Self {
        let first_holder = Coordinates {
            stage: stages[0],
            ..Coordinates::default()
        };
        let placement = Placement::of(param, layout, stages, first_holder);
        let unsplit = SplitRule::whole(layout.rank_at(first_holder));

        // Tensor-parallel ranks are neighbours, and the first of each set of copies writes.
        let in_parts = match &placement.cut {
            Some(cut) => {
                unsplit.in_parts(cut.dim, cut.axis.width(), cut.parts, placement.copy.size)
            }
            None => unsplit,
        };
        // Neighbouring data ranks hold different experts, and then the pattern repeats.
        let slabs = layout.sharding(placement.holders).stride;

        // Without ZeRO any replica can write any value, so they share the work.
        let is_sharded = placement.shard.size > 1;
        let writers = if is_sharded || param.count() < WORTH_DIVIDING {
            placement.shard.size
        } else {
            placement.replica.size
        };
        Self {
            per_value: in_parts
                .in_slabs(slabs, layout.tp)
                .in_shares(writers, slabs * layout.tp),
            whole: unsplit.in_slabs(slabs, layout.tp),
        }
    }
}
