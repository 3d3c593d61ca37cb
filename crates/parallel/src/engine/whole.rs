//! Moves between a rank's window and the whole parameter, for an optimizer such as Muon that needs all of a matrix.

use ashloom_core::{Param, host};
use burn::Tensor;

use crate::Result;
use crate::comm::Collective;
use crate::mesh::Mesh;
use crate::placement::{Cut, Placement};
use crate::plan::Plan;

pub(super) struct Whole<'a> {
    param: &'a Param,
    placement: &'a Placement,
    mesh: &'a Mesh,
}

impl<'a> Whole<'a> {
    pub(super) fn new(plan: &'a Plan, mesh: &'a Mesh, param: usize) -> Self {
        Self {
            param: plan.param(param),
            placement: &plan.placements[&param],
            mesh,
        }
    }

    /// The parameter's shape as three dimensions, with `len` values along the cut one in the middle.
    fn around(&self, cut: &Cut, len: usize) -> [usize; 3] {
        let shape = self.param.shape();
        [
            shape[..cut.dim].iter().product(),
            len,
            shape[cut.dim + 1..].iter().product(),
        ]
    }

    /// The whole tensor of which this rank has `window`. All its holders must call this, and all get the same.
    pub(super) fn gather(&self, window: Tensor<1>) -> Result<Tensor<1>> {
        let held = self.mesh.shards.run(
            Collective::AllGather(vec![self.placement.held.len()]),
            window,
        )?;
        let Some(cut) = &self.placement.cut else {
            return Ok(held);
        };

        // Each rank puts its own values among zeros, and an all-reduce joins them.
        let range = cut.share.values(cut.axis);
        let placed = host::place(
            held.reshape(self.around(cut, range.len())),
            1,
            range,
            cut.axis.values(),
        );
        self.mesh
            .tensor
            .run(Collective::AllReduce, cut.share.once(placed).flatten(0, 2))
    }

    /// This rank's window of `whole`. It is a copy, since a view would keep the whole alive.
    pub(super) fn own_window(&self, whole: Tensor<1>) -> Tensor<1> {
        let stored = &self.placement.stored;
        if stored.len() == self.param.count() {
            return whole;
        }
        let mut held = whole;
        if let Some(cut) = &self.placement.cut {
            let range = cut.share.values(cut.axis);
            held = held
                .reshape(self.around(cut, cut.axis.values()))
                .narrow(1, range.start, range.len())
                .flatten(0, 2);
        }
        let window = host::window(&held, stored.window());
        if stored.is_empty() {
            return window;
        }
        host::zeros(stored.len(), &held.device()).slice_assign(0..stored.len(), window)
    }
}
