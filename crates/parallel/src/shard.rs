use ashloom_core::engine::{Peers, host};
use ashloom_core::{Param, StateSpec};
use ashloom_store::{Region, balanced};
use burn::Tensor;

use crate::mesh::Mesh;
use crate::{Layout, Training, tensor};

/// What one rank keeps of one parameter.
pub struct Shard {
    pub(crate) param: Param,
    /// The box that this rank computes with.
    pub(crate) held: Region,
    /// The window of that box that it stores and updates.
    pub(crate) region: Region,
    /// Its place among the tensor-parallel ranks with the same box.
    pub(crate) copy: Peers,
    /// `None` if frozen.
    pub(crate) training: Option<Training>,
    pub(crate) weight: Tensor<1>,
    pub(crate) gradient: Option<Tensor<1>>,
    /// Empty until the first update or a resume, so that evaluating costs no optimizer memory.
    pub(crate) state: Vec<Tensor<1>>,
}

impl Shard {
    /// A shard with no values yet.
    pub(crate) fn new(param: &Param, training: Option<Training>, layout: &Layout, mesh: &Mesh) -> Self {
        let (held, copy) = tensor::held(layout, param, mesh.at.tp);
        let region = held.narrow(balanced(held.len(), mesh.shards.size(), mesh.shards.rank()));
        let weight = host::flat(Vec::new());
        Self { param: param.clone(), held, region, copy, training, weight, gradient: None, state: Vec::new() }
    }

    /// The parameter.
    pub fn param(&self) -> &Param {
        &self.param
    }

    /// Which of its values are here. Other ranks may hold some of the same.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Those values, flat.
    pub fn weight(&self) -> Tensor<1> {
        self.weight.clone()
    }

    /// Their gradient over the global batch, between the backward pass and the update, unless they are frozen.
    pub fn gradient(&self) -> Option<Tensor<1>> {
        self.gradient.clone()
    }

    /// The optimizer's state, in the order it declared; empty before the first update.
    pub fn state(&self) -> impl Iterator<Item = (StateSpec, Tensor<1>)> {
        self.state_specs().into_iter().zip(self.state.iter().cloned())
    }

    pub(crate) fn state_specs(&self) -> Vec<StateSpec> {
        self.training.as_ref().map_or_else(Vec::new, |training| training.optimizer.state(&self.param))
    }

    /// The part of a state tensor that this rank keeps.
    pub(crate) fn state_region(&self, spec: &StateSpec) -> Region {
        spec.shape.as_deref().map_or_else(|| self.region.clone(), Region::whole)
    }
}
