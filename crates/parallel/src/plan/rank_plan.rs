//! All that is decided about one rank's work before it has any tensors. It never changes afterwards.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ashloom_core::engine::Record;
use ashloom_core::{Model, Param, StateSpec};

use super::base::BaseLink;
use super::placement::Placement;
use super::stages::Stages;
use super::training::Training;
use crate::error::Result;
use crate::layout::{Coordinates, Holders, Layout};

/// Parameters and parts are known by their index in the model.
pub(crate) struct Plan {
    pub model: Arc<Model>,
    pub layout: Layout,
    pub seed: u64,
    pub stages: Stages,
    /// This rank's place in the layout.
    pub at: Coordinates,
    /// The placement of each parameter that this rank's stage uses.
    pub placements: BTreeMap<usize, Placement>,
    /// How each parameter of the whole model is trained; `None` for a frozen one.
    pub training: Vec<Option<Training>>,
    /// The backward pass stops at this part, since nothing before it is trained.
    pub first_trainable_part: usize,
    /// The frozen weights that checkpoints leave out.
    pub base: Option<BaseLink>,
    /// The parameters that are stored in bf16 alone. They are frozen matrices that no checkpoint holds.
    pub narrowed: BTreeSet<usize>,
    /// Whether the CPU's kernels get those parameters as they are. Otherwise they are widened for each use.
    pub keeps_narrow: bool,
    /// Whether all sums over sequences and ranks are independent of their order.
    pub is_exact: bool,
}

impl Plan {
    pub(crate) fn new(
        model: Arc<Model>,
        layout: Layout,
        seed: u64,
        training: Vec<Option<Training>>,
        rank: usize,
    ) -> Result<Self> {
        let stages = Stages::new(&layout, &model)?;
        let at = layout.coordinates(rank);

        let mut placements = BTreeMap::new();
        for param in model.params() {
            let users = stages.using(param);
            if users.contains(&at.stage) {
                placements.insert(param.index(), Placement::of(param, &layout, users, at));
            }
        }

        let is_frozen = |&param: &usize| training[param].is_none();
        let parts = model.parts().iter();
        let first_trainable_part = parts
            .take_while(|part| part.params().iter().all(is_frozen))
            .count();

        Ok(Self {
            model,
            layout,
            seed,
            stages,
            at,
            placements,
            training,
            first_trainable_part,
            base: None,
            narrowed: BTreeSet::new(),
            keeps_narrow: false,
            is_exact: false,
        })
    }

    /// Whether checkpoints leave out `param`, because their base has it.
    pub(crate) fn is_in_base(&self, param: usize) -> bool {
        self.base
            .as_ref()
            .is_some_and(|base| base.params.contains(&param))
    }

    pub(crate) fn param(&self, index: usize) -> &Param {
        &self.model.params()[index]
    }

    pub(crate) fn params_of(&self, part: usize) -> &[usize] {
        self.model.parts()[part].params()
    }

    /// All ranks of this stage that have some of the same values as this one, for the parameters
    /// of these `holders`.
    pub(crate) fn stage_members(&self, holders: Holders) -> Vec<Coordinates> {
        let stride = self.layout.sharding(holders).stride;
        let mut members = Vec::new();
        for data in (self.at.data % stride..self.layout.data_ranks()).step_by(stride) {
            members.extend((0..self.layout.tp).map(|tp| Coordinates {
                data,
                tp,
                ..self.at
            }));
        }
        members
    }

    /// The placement of `param` on another rank of this stage.
    pub(crate) fn placement_at(&self, param: usize, at: Coordinates) -> Placement {
        let param = self.param(param);
        Placement::of(param, &self.layout, self.stages.using(param), at)
    }

    /// The last part, which computes the logits and the loss. The first part is the embedding.
    pub(crate) fn head(&self) -> usize {
        self.model.block_count() + 1
    }

    pub(crate) fn trains(&self, param: usize) -> bool {
        self.training.get(param).is_some_and(Option::is_some)
    }

    /// The state that the optimizer of `param` declares; none if it is frozen.
    pub(crate) fn state_specs(&self, param: usize) -> Vec<StateSpec> {
        match &self.training[param] {
            Some(training) => training.state_specs(self.param(param)),
            None => Vec::new(),
        }
    }

    /// Whether the optimizer of `param` must see all of it, or of each expert, at once, as Muon must.
    pub(crate) fn updates_whole(&self, param: usize) -> bool {
        let Some(training) = &self.training[param] else {
            return false;
        };
        let has_shaped_state = self
            .state_specs(param)
            .iter()
            .any(|spec| spec.shape.is_some());
        has_shaped_state
            || training
                .optimizer
                .needs_whole(&self.param(param).of_one_expert())
    }

    /// What the backward pass of `part` must give.
    pub(crate) fn record_of(&self, part: usize) -> Record {
        match part.cmp(&self.first_trainable_part) {
            Ordering::Less => Record::Nothing,
            Ordering::Equal => Record::Params,
            Ordering::Greater => Record::ParamsAndInput,
        }
    }

    /// Whether the backward pass reaches `chunk`.
    pub(crate) fn needs_gradient(&self, chunk: usize) -> bool {
        self.stages.parts_of(chunk).end > self.first_trainable_part
    }

    /// Whether gradients are reduce-scattered after every micro-batch, as under ZeRO 2 and 3.
    pub(crate) fn shards_gradients(&self, holders: Holders) -> bool {
        self.layout.zero >= 2 && self.layout.sharding(holders).shards > 1
    }
}
