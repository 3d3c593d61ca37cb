//! Updates by optimizers that must see a whole parameter, such as Muon.
//!
//! The ranks of a stage take the parameters in rounds, and in each round every rank owns at most one.
//! A round has three parts:
//!
//! 1. All-to-alls bring each owner the windows of its parameter's gradient, weight and state.
//! 2. The owners run their optimizers, all at the same time.
//! 3. All-to-alls bring every rank its windows of the new weights and state.
//!
//! So each parameter is updated once, not once by every rank that holds part of it, and no rank
//! collects more than one whole parameter at a time.
//!
//! Experts are collected only among the ranks that hold the same ones, and the optimizer is given
//! one expert's matrix at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ashloom_core::{StateSpec, host};
use burn::Tensor;

use super::pieces::{self, Cutter};
use super::step::OptimizerStep;
use crate::comm::Group;
use crate::error::Result;
use crate::layout::{Coordinates, Holders};
use crate::plan::Placement;

pub(super) fn update(
    step: &OptimizerStep,
    mut gradients: BTreeMap<usize, Tensor<1>>,
) -> Result<()> {
    for (&holders, groups) in &step.mesh.holders {
        if let Some(stage) = &groups.stage {
            let is_held_here =
                |param: &usize, _: &mut _| step.plan.placements[param].holders == holders;
            let gradients = gradients.extract_if(.., is_held_here).collect();
            update_among(step, stage, holders, gradients)?;
        }
    }
    Ok(())
}

fn update_among(
    step: &OptimizerStep,
    stage: &Group,
    holders: Holders,
    mut gradients: Vec<(usize, Tensor<1>)>,
) -> Result<()> {
    // A round lasts as long as its largest parameter takes, so those of one size go together.
    gradients.sort_by_key(|&(param, _)| Reverse(step.plan.param(param).count()));

    let members = step.plan.stage_members(holders);
    let mut gradients = gradients.into_iter().peekable();
    while gradients.peek().is_some() {
        let (params, gradients): (Vec<_>, Vec<_>) = gradients.by_ref().take(stage.size()).unzip();
        Round::new(step, stage, &members, params).run(gradients)?;
    }
    Ok(())
}

/// How one of a parameter's tensors is spread over the ranks.
#[derive(Clone, Copy)]
enum Spread {
    /// As the weight is.
    InWindows,
    /// Every rank has all of its values, which are this many. That is state with a shape of its own.
    Whole(usize),
}

impl Spread {
    fn of(spec: &StateSpec, placement: &Placement) -> Self {
        match &spec.shape {
            Some(_) => Self::Whole(placement.state_region(spec).len()),
            None => Self::InWindows,
        }
    }
}

/// One parameter of a round. Its tensors are numbered by *slot*: the weight is slot 0, and the
/// optimizer's state follows.
struct Owned {
    param: usize,
    /// By slot.
    spreads: Vec<Spread>,
}

struct Round<'a> {
    step: &'a OptimizerStep<'a>,
    stage: &'a Group,
    /// The place of each rank of that group.
    members: &'a [Coordinates],
    /// The parameters, by their owner's rank in the stage.
    owned: Vec<Owned>,
    /// If this rank owns a parameter, that parameter's placement on each rank of the stage.
    placements_of_own: Vec<Placement>,
}

impl<'a> Round<'a> {
    fn new(
        step: &'a OptimizerStep<'a>,
        stage: &'a Group,
        members: &'a [Coordinates],
        params: Vec<usize>,
    ) -> Self {
        let mut placements_of_own = Vec::new();
        if let Some(&own) = params.get(stage.rank()) {
            placements_of_own.extend(members.iter().map(|&at| step.plan.placement_at(own, at)));
        }

        let mut owned = Vec::new();
        for param in params {
            let mut spreads = vec![Spread::InWindows];
            for spec in step.plan.state_specs(param) {
                spreads.push(Spread::of(&spec, &step.plan.placements[&param]));
            }
            owned.push(Owned { param, spreads });
        }
        Self {
            step,
            stage,
            members,
            owned,
            placements_of_own,
        }
    }

    /// `gradients` holds this rank's window for each parameter of the round.
    fn run(&self, gradients: Vec<Tensor<1>>) -> Result<()> {
        let slots = self
            .owned
            .iter()
            .map(|owned| owned.spreads.len())
            .max()
            .unwrap_or(0);
        let mut windows = Vec::new();
        for owned in &self.owned {
            let (weight, state) = self.step.take(owned.param);
            windows.push([weight].into_iter().chain(state));
        }

        // 1. A gradient is spread like its weight, so it travels as slot 0 does.
        let gradient = self.collect(0, gradients.into_iter().map(Some).collect())?;
        let mut wholes = Vec::new();
        for slot in 0..slots {
            let windows_in_slot = windows.iter_mut().map(Iterator::next).collect();
            wholes.extend(self.collect(slot, windows_in_slot)?);
        }

        // 2. Only an owner has a gradient now.
        if let Some(gradient) = gradient {
            wholes = self.update_own(gradient, wholes)?;
        }

        // 3.
        let mut wholes = wholes.into_iter();
        let mut new_windows = vec![Vec::new(); self.owned.len()];
        for slot in 0..slots {
            let received = self.distribute(slot, wholes.next())?;
            for (tensors, window) in new_windows.iter_mut().zip(received) {
                tensors.push(window);
            }
        }
        for (owned, mut tensors) in self.owned.iter().zip(new_windows) {
            tensors.truncate(owned.spreads.len());
            let weight = tensors.remove(0);
            self.step.put_back(owned.param, (weight, tensors));
        }
        Ok(())
    }

    /// Runs the optimizer on the parameter that this rank owns. Tensors come and go by slot.
    fn update_own(&self, gradient: Tensor<1>, tensors: Vec<Tensor<1>>) -> Result<Vec<Tensor<1>>> {
        let param = self.owned[self.stage.rank()].param;
        let Some(experts) = &self.step.plan.placements[&param].experts else {
            return self.update_matrix(param, gradient, tensors);
        };

        let mut results = vec![Vec::new(); tensors.len()];
        for expert in 0..experts.len() {
            let of_expert = |stacked: &Tensor<1>| {
                let len = stacked.dims()[0] / experts.len();
                host::window(stacked, expert * len..(expert + 1) * len)
            };
            let updated = self.update_matrix(
                param,
                of_expert(&gradient),
                tensors.iter().map(of_expert).collect(),
            )?;
            for (of_slot, tensor) in results.iter_mut().zip(updated) {
                of_slot.push(tensor);
            }
        }
        Ok(results
            .into_iter()
            .map(|of_slot| host::join(of_slot, 0))
            .collect())
    }

    /// Runs the optimizer on all of a parameter, or on one of its experts.
    fn update_matrix(
        &self,
        param: usize,
        gradient: Tensor<1>,
        mut tensors: Vec<Tensor<1>>,
    ) -> Result<Vec<Tensor<1>>> {
        let weight = tensors.remove(0);
        let mut update = self.step.prepare(param, gradient, (weight, tensors));
        update.param = update.param.of_one_expert();

        let optimizer = self.step.training(param).optimizer.as_ref();
        let (weight, state) = self.step.apply(optimizer, vec![update])?.swap_remove(0);
        Ok([weight].into_iter().chain(state).collect())
    }

    /// Sends each owner this rank's window of the tensor in `slot`. Returns the whole tensor of the
    /// parameter that this rank owns, if there is one.
    fn collect(
        &self,
        slot: usize,
        mut windows: Vec<Option<Tensor<1>>>,
    ) -> Result<Option<Tensor<1>>> {
        let rank = self.stage.rank();
        let own_spread = self.spread(rank, slot);
        let mut whole = None;
        if let Some(Spread::Whole(_)) = own_spread {
            whole = windows[rank].take();
        }

        let mut outgoing = self.no_pieces();
        for (owner, window) in windows.into_iter().enumerate() {
            let param = self.owned[owner].param;
            let at_owner = self.step.plan.placement_at(param, self.members[owner]);
            if let (Some(window), Some(Spread::InWindows)) = (window, self.spread(owner, slot))
                && supplies(&self.step.plan.placements[&param], &at_owner)
            {
                outgoing[owner] = window;
            }
        }

        let mut incoming_lens = vec![0; self.stage.size()];
        if let Some(Spread::InWindows) = own_spread {
            for (len, at_peer) in incoming_lens.iter_mut().zip(&self.placements_of_own) {
                if supplies(at_peer, &self.placements_of_own[rank]) {
                    *len = at_peer.stored.len();
                }
            }
        }

        let received = self.stage.all_to_all(outgoing, &incoming_lens)?;
        if let Some(Spread::InWindows) = own_spread {
            let param = self.step.plan.param(self.owned[rank].param);
            whole = Some(pieces::join(
                param,
                self.placements_of_own.iter().zip(received),
            ));
        }
        Ok(whole)
    }

    /// Sends each rank its window of `whole`, and returns this rank's window from each owner.
    fn distribute(&self, slot: usize, whole: Option<Tensor<1>>) -> Result<Vec<Tensor<1>>> {
        let rank = self.stage.rank();
        let outgoing = match (whole, self.spread(rank, slot)) {
            (Some(whole), Some(Spread::InWindows)) => {
                let mut cutter = Cutter::new(self.step.plan.param(self.owned[rank].param), whole);
                self.placements_of_own
                    .iter()
                    .map(|at_peer| cutter.window(at_peer))
                    .collect()
            }
            (Some(whole), Some(Spread::Whole(_))) => vec![whole; self.stage.size()],
            _ => self.no_pieces(),
        };

        let len_from = |owner: usize| match self.spread(owner, slot) {
            Some(Spread::InWindows) => self.step.plan.placements[&self.owned[owner].param]
                .stored
                .len(),
            Some(Spread::Whole(len)) => len,
            None => 0,
        };
        let incoming_lens: Vec<_> = (0..self.stage.size()).map(len_from).collect();
        self.stage.all_to_all(outgoing, &incoming_lens)
    }

    /// `None` if `owner` has no parameter in this round, or one with fewer tensors.
    fn spread(&self, owner: usize, slot: usize) -> Option<Spread> {
        self.owned.get(owner)?.spreads.get(slot).copied()
    }

    fn no_pieces(&self) -> Vec<Tensor<1>> {
        vec![host::flat(Vec::new()); self.stage.size()]
    }
}

/// Of all ranks that store one window, the one in the owner's own replica and copy sends it. So an
/// owner that stores a window itself is never sent it.
fn supplies(sender: &Placement, owner: &Placement) -> bool {
    sender.replica.rank == owner.replica.rank && sender.copy.rank == owner.copy.rank
}
