//! Where each parameter's values are, as a pure function of the layout.
//!
//! Three things cut a parameter, in this order. The pipeline puts it on the stages that use it. Tensor parallelism cuts
//! one of its dimensions, which leaves the box that a rank computes with. ZeRO cuts the values of that box into equal
//! windows, of which a rank stores and updates one.

use ashloom_core::engine::{GroupRank, Share};
use ashloom_core::{Axis, Param, StateSpec};
use ashloom_store::{Region, balanced};

use crate::layout::Coordinates;
use crate::pipeline::Stages;
use crate::{Layout, tensor};

/// The dimension of a parameter that tensor parallelism cuts.
#[derive(Clone)]
pub(crate) struct Cut {
    pub dim: usize,
    pub axis: Axis,
    /// This rank's part of the axis.
    pub share: Share,
}

/// One rank's part of one parameter.
#[derive(Clone)]
pub(crate) struct Placement {
    /// The stages that use the parameter, ascending. There are several if it is tied.
    pub stages: Vec<usize>,
    pub cut: Option<Cut>,
    /// The box that this rank computes with.
    pub held: Region,
    /// The window of that box that it stores and updates.
    pub stored: Region,
    /// Its place among the tensor-parallel ranks that have the same box.
    pub copy: GroupRank,
    /// Whether it is the first of the ranks that store the same window, and so the one that counts in a global sum.
    pub is_primary: bool,
}

impl Placement {
    /// The placement of `param` on the rank `at`, or `None` if that rank's stage does not use it.
    pub(crate) fn of(
        param: &Param,
        layout: &Layout,
        stages: &Stages,
        at: Coordinates,
    ) -> Option<Self> {
        let stages = stages.holders(param).to_vec();
        if !stages.contains(&at.stage) {
            return None;
        }
        let cut = tensor::cut_of(layout, param).map(|(dim, axis)| Cut {
            dim,
            axis,
            share: tensor::share(layout, axis, at.tp),
        });
        let (held, copy) = tensor::held(layout, param, at.tp);
        let shards = layout.shards();
        let stored = held.narrow(balanced(held.len(), shards, at.dp % shards));
        let is_primary = copy.rank == 0 && at.dp < shards && stages[0] == at.stage;
        Some(Self {
            stages,
            cut,
            held,
            stored,
            copy,
            is_primary,
        })
    }

    /// The part of a tensor of optimizer state that this rank stores.
    pub(crate) fn state_region(&self, spec: &StateSpec) -> Region {
        spec.shape
            .as_deref()
            .map_or_else(|| self.stored.clone(), Region::whole)
    }
}
