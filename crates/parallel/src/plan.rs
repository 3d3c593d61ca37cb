//! All that is decided about one rank's work before it has any tensors. It never changes afterwards.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::engine::Record;
use ashloom_core::{Model, Optimizer, Param, StateSpec};

use crate::layout::Coordinates;
use crate::pipeline::Stages;
use crate::placement::Placement;
use crate::{Layout, Result};

/// How one parameter is trained.
#[derive(Clone)]
#[non_exhaustive]
pub struct Training {
    /// Its optimizer.
    pub optimizer: Arc<dyn Optimizer>,
    /// Multiplies the learning rate.
    pub lr_scale: f64,
    /// Its rate of decoupled weight decay.
    pub weight_decay: f64,
}

impl Training {
    /// Training by `optimizer` at the full learning rate.
    pub fn new(optimizer: Arc<dyn Optimizer>, weight_decay: f64) -> Self {
        Self {
            optimizer,
            lr_scale: 1.0,
            weight_decay,
        }
    }
}

/// Parameters are known by their index in the model.
pub(crate) struct Plan {
    pub model: Arc<Model>,
    pub layout: Layout,
    pub seed: u64,
    pub stages: Stages,
    pub at: Coordinates,
    /// Of the parameters on this rank's stage.
    pub placements: BTreeMap<usize, Placement>,
    /// Of all parameters; `None` for a frozen one.
    pub training: Vec<Option<Training>>,
    /// The backward pass stops at this part, since nothing before it is trained.
    pub first_trainable_part: usize,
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
        let placement =
            |param: &Param| Some((param.index(), Placement::of(param, &layout, &stages, at)?));
        let placements = model.params().iter().filter_map(placement).collect();
        let is_frozen = |&param: &usize| training[param].is_none();
        let first_trainable_part = model
            .parts()
            .iter()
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
        })
    }

    pub(crate) fn param(&self, index: usize) -> &Param {
        &self.model.params()[index]
    }

    pub(crate) fn params_of(&self, part: usize) -> &[usize] {
        self.model.parts()[part].params()
    }

    pub(crate) fn trains(&self, param: usize) -> bool {
        self.training.get(param).is_some_and(Option::is_some)
    }

    /// The state that the optimizer of `param` declares; none if it is frozen.
    pub(crate) fn state_specs(&self, param: usize) -> Vec<StateSpec> {
        self.training[param]
            .as_ref()
            .map_or_else(Vec::new, |training| {
                training.optimizer.state(self.param(param))
            })
    }

    /// What the backward pass of `part` must give.
    pub(crate) fn record_of(&self, part: usize) -> Record {
        match part.cmp(&self.first_trainable_part) {
            Ordering::Less => Record::Nothing,
            Ordering::Equal => Record::Params,
            Ordering::Greater => Record::ParamsAndInput,
        }
    }

    /// Whether gradients are reduce-scattered after every micro-batch, as under ZeRO 2 and 3.
    pub(crate) fn shards_gradients(&self) -> bool {
        self.layout.zero >= 2 && self.layout.shards() > 1
    }
}
