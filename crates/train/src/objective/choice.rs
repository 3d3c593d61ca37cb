//! Which objective a run has, given its settings and its data.

use std::sync::Arc;

use ashloom_core::Objective;
use ashloom_parallel::{EngineBuilder, FrozenModel};

use super::{Distillation, Dpo};
use crate::config::DistillSection;
use crate::{Error, ModelSource, Result, RunConfig};

/// A run's loss, and the frozen model that it reads.
#[derive(Clone, Default)]
pub(crate) struct Choice {
    /// `None` for the model's own loss.
    pub objective: Option<Arc<dyn Objective>>,
    /// `None` for the run's first weights.
    pub other_model: Option<ModelSource>,
    /// Whether the objective is the built-in DPO.
    pub is_dpo: bool,
}

impl Choice {
    /// `own` and `other_model` are what the program gave.
    pub(crate) fn new(
        source: &ModelSource,
        config: &RunConfig,
        holds_pairs: bool,
        own: Option<Arc<dyn Objective>>,
        other_model: Option<ModelSource>,
    ) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Input(problem.into()));
        let distill = &config.distill;
        if holds_pairs && distill.teacher.is_some() {
            return refuse(
                "the data holds pairs of answers, which are not distilled; leave out --teacher, or name the reference of DPO with dpo.reference",
            );
        }
        if !holds_pairs && config.dpo.reference.is_some() {
            return refuse(
                "dpo.reference is set, and the data holds no pairs of answers; give records with `chosen` and `rejected`, adding --shape preference if they also have `messages` or `text`",
            );
        }
        if other_model.is_none() && config.frozen_model_name().is_some() {
            return refuse(
                "the configuration names a frozen model, which only the command line resolves; give it to `Trainer::frozen_model` or `evaluate_against`",
            );
        }
        if other_model.is_none() && *distill != DistillSection::default() {
            return refuse("[distill] has settings but no teacher; add --teacher");
        }

        let is_dpo = own.is_none() && holds_pairs;
        let objective: Option<Arc<dyn Objective>> = match own {
            Some(own) => Some(own),
            None if holds_pairs => Some(Arc::new(Dpo::new(config.dpo.beta as f32)?)),
            None if other_model.is_some() => Some(Arc::new(Distillation::new(
                distill.temperature as f32,
                distill.hard_weight as f32,
            )?)),
            None => None,
        };
        let choice = Self {
            objective,
            other_model,
            is_dpo,
        };

        if let Some(other) = &choice.other_model {
            if !choice.needs_frozen_model() {
                return refuse(
                    "a frozen model is given, and the objective needs none; leave it out",
                );
            }
            check_can_read_the_same(source, other, config)?;
        }
        Ok(choice)
    }

    pub(crate) fn needs_frozen_model(&self) -> bool {
        self.objective
            .as_ref()
            .is_some_and(|objective| objective.needs_frozen_model())
    }

    /// Gives `builder` the objective and any other model.
    pub(crate) fn apply(&self, mut builder: EngineBuilder) -> EngineBuilder {
        if let Some(objective) = &self.objective {
            builder = builder.objective(objective.clone());
        }
        if let Some(other) = &self.other_model {
            builder = builder.frozen_model(FrozenModel::Other(
                other.model().clone(),
                other.weights().clone(),
            ));
        }
        builder
    }
}

fn check_can_read_the_same(
    source: &ModelSource,
    other: &ModelSource,
    config: &RunConfig,
) -> Result<()> {
    let seq_len = config.seq_len(source.model());
    let positions = other.model().max_positions();
    if seq_len > positions {
        return Err(Error::Input(format!(
            "the frozen model has {positions} positions, and a sequence {seq_len}; lower --seq-len"
        )));
    }
    if let (Some(own), Some(of_other)) = (source.tokenizer(), other.tokenizer())
        && !own.has_ids_of(&of_other)?
        && !of_other.has_ids_of(&own)?
    {
        return Err(Error::Input(
            "the frozen model has another tokenizer, whose ids stand for other text; use two models of one tokenizer".into(),
        ));
    }
    Ok(())
}
