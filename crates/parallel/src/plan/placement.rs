//! Where each parameter's values are, as a pure function of the layout.
//!
//! Four things cut a parameter, in this order:
//!
//! 1. The pipeline puts it on the stages that use it.
//! 2. Expert parallelism cuts the first dimension of stacked experts.
//! 3. Tensor parallelism cuts one other dimension. That leaves the *box* that a rank computes with.
//! 4. ZeRO cuts the values of the box, flat, into equal *windows*. A rank stores and updates one.

use std::ops::Range;

use ashloom_core::engine::{GroupRank, Share};
use ashloom_core::{Axis, Param, StateSpec};
use ashloom_store::{Region, balanced};

use super::tensor_parallel;
use crate::layout::{Coordinates, Holders, Layout};

/// The dimension of a parameter that tensor parallelism cuts.
#[derive(Clone)]
pub(crate) struct Cut {
    pub dim: usize,
    pub axis: Axis,
    /// Into how many parts the axis is cut.
    pub parts: usize,
    /// This rank's part of the axis.
    pub share: Share,
}

/// One rank's part of one parameter.
#[derive(Clone)]
pub(crate) struct Placement {
    /// The stages that use the parameter, ascending. There are several if it is tied.
    pub stages: Vec<usize>,
    pub holders: Holders,
    /// The experts on this rank, if the parameter stacks experts.
    pub experts: Option<Range<usize>>,
    pub cut: Option<Cut>,
    /// The box that this rank computes with.
    pub held: Region,
    /// The window of that box that this rank stores and updates.
    pub stored: Region,
    /// This rank's place among the tensor-parallel ranks that have the same box.
    pub copy: GroupRank,
    /// This rank's place among the data-parallel ranks that divide the box into windows.
    pub shard: GroupRank,
    /// This rank's place among the data-parallel ranks that store the same window.
    pub replica: GroupRank,
    /// Whether this is the first of all ranks that store the window, which alone counts in a global sum.
    pub is_primary: bool,
}

impl Placement {
    /// The placement of `param` on the rank `at`, which is on one of the `stages` that use it.
    pub(crate) fn of(param: &Param, layout: &Layout, stages: &[usize], at: Coordinates) -> Self {
        let cut = Cut::of(param, layout, at.tp);
        let mut ranges: Vec<_> = param.axes().iter().map(|axis| 0..axis.values()).collect();
        let mut copy = GroupRank {
            rank: at.tp,
            size: layout.tp,
        };
        if let Some(cut) = &cut {
            ranges[cut.dim] = cut.share.values(cut.axis);
            copy = cut.share.copy;
        }

        let holders = layout.holders_of(param);
        let experts = param
            .experts()
            .map(|count| balanced(count, layout.ep, at.data % layout.ep));
        if let Some(experts) = &experts {
            ranges[0] = experts.clone();
        }
        let held = Region::new(ranges);

        let sharding = layout.sharding(holders);
        let holder = at.data / sharding.stride;
        let shard = GroupRank {
            rank: holder % sharding.shards,
            size: sharding.shards,
        };
        let replica = GroupRank {
            rank: holder / sharding.shards,
            size: sharding.replicas,
        };
        let stored = held.narrow(balanced(held.len(), shard.size, shard.rank));

        Self {
            stages: stages.to_vec(),
            holders,
            experts,
            cut,
            held,
            stored,
            copy,
            shard,
            replica,
            is_primary: copy.rank == 0 && replica.rank == 0 && stages[0] == at.stage,
        }
    }

    /// The part of a tensor of optimizer state that this rank stores. State with a shape of its own
    /// is cut only between experts.
    pub(crate) fn state_region(&self, spec: &StateSpec) -> Region {
        match &spec.shape {
            Some(shape) => self.own_experts_of(shape),
            None => self.stored.clone(),
        }
    }

    /// This rank's experts of a tensor of `shape`; all of it if the parameter has no experts.
    pub(crate) fn own_experts_of(&self, shape: &[usize]) -> Region {
        let mut ranges: Vec<_> = shape.iter().map(|&len| 0..len).collect();
        if let Some(experts) = &self.experts {
            ranges[0] = experts.clone();
        }
        Region::new(ranges)
    }
}

impl Cut {
    /// A checked layout cuts at most one axis of a parameter.
    fn of(param: &Param, layout: &Layout, tp_rank: usize) -> Option<Self> {
        for (dim, &axis) in param.axes().iter().enumerate() {
            let parts = tensor_parallel::parts(layout, axis);
            if parts > 1 {
                let share = tensor_parallel::share(layout, axis, tp_rank);
                return Some(Self {
                    dim,
                    axis,
                    parts,
                    share,
                });
            }
        }
        None
    }
}
