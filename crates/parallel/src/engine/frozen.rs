//! The second, frozen model of an engine: a teacher, or the reference of preference tuning.

use std::collections::BTreeSet;
use std::sync::Arc;

use ashloom_core::kernels::Precision;
use ashloom_core::{Model, Param};

use crate::checkpoint::{self, LoadRules, Weights};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::runner::PartRunner;
use crate::runtime::RankRuntime;
use crate::state::{FirstWeights, Stores, WeightStore};

/// The model whose logits an [`Objective`](ashloom_core::Objective) reads. It is sharded as the trained model is.
///
/// # Example
/// ```
/// # use std::sync::Arc;
/// # use ashloom_core::{Model, Objective};
/// # use ashloom_parallel::{EngineBuilder, FrozenModel, Weights};
/// # fn example(builder: EngineBuilder, distillation: Arc<dyn Objective>, teacher: Arc<Model>) {
/// let weights = Weights::Published("models/teacher".into());
/// let builder = builder
///     .objective(distillation)
///     .frozen_model(FrozenModel::Other(teacher, weights));
/// # }
/// ```
#[derive(Clone, Default)]
#[non_exhaustive]
#[doc(alias = "ref_model", alias = "teacher")]
pub enum FrozenModel {
    /// The trained model as it was before the run's first step. Only the weights that are trained are held twice,
    /// and checkpoints keep their first values for a resume.
    #[default]
    FirstWeights,
    /// [`FrozenModel::FirstWeights`] of the run whose checkpoint the engine loads, even without resuming that run.
    #[doc(hidden)]
    FirstWeightsOfCheckpoint,
    /// Another model with the same vocabulary, and its weights. Checkpoints hold nothing of it.
    Other(Arc<Model>, Weights),
}

/// What building a frozen model needs to know of the trained one.
pub(super) struct Trained<'a> {
    pub runner: &'a PartRunner,
    pub mesh: &'a Mesh,
    pub weights: &'a Weights,
    pub rules: &'a LoadRules,
    pub precision: Precision,
}

impl FrozenModel {
    /// Checks that another model can run beside `trained` under `layout`.
    pub(super) fn check(&self, trained: &Model, layout: &Layout) -> Result<()> {
        let Self::Other(model, _) = self else {
            return Ok(());
        };
        if model.vocab_size() != trained.vocab_size() {
            return Err(Error::Weights(format!(
                "the frozen model has a vocabulary of {}, and the trained one of {}; use two models of one tokenizer",
                model.vocab_size(),
                trained.vocab_size()
            )));
        }

        let mut layout = layout_of_other(layout);
        if model.experts().is_none() {
            layout.ep = 1;
        }
        match layout.check(model) {
            Err(Error::Layout(problem)) => {
                Err(Error::Layout(format!("for the frozen model, {problem}")))
            }
            checked => checked,
        }
    }

    /// Loads this rank's share. First weights are also noted in the trained model's `stores`, for saving.
    pub(super) fn build(&self, trained: &Trained, stores: &mut Stores) -> Result<PartRunner> {
        let runtime = &trained.runner.runtime;
        let (plan, weights) = match self {
            Self::Other(model, weights) => load_other(trained, model, weights)?,
            Self::FirstWeights | Self::FirstWeightsOfCheckpoint => {
                let is_resume = matches!(trained.weights.own(), Weights::Resume(_));
                let first = first_weights(
                    trained,
                    is_resume || matches!(self, Self::FirstWeightsOfCheckpoint),
                )?;
                stores.first_weights = Some(first.clone());

                let mut plan = frozen_plan(
                    trained,
                    runtime.plan.model.clone(),
                    runtime.plan.layout.clone(),
                )?;
                plan.narrowed.clone_from(&runtime.plan.narrowed);
                (plan, first.store)
            }
        };

        let runtime = RankRuntime {
            plan: Arc::new(plan),
            weights,
            gradients: Arc::default(),
            ..RankRuntime::clone(runtime)
        };
        Ok(PartRunner {
            runtime: Arc::new(runtime),
            kernels: trained.runner.kernels.clone(),
            objective: None,
        })
    }
}

/// A stated division of the blocks is that of the trained model alone.
fn layout_of_other(layout: &Layout) -> Layout {
    let mut layout = layout.clone();
    layout.blocks_per_chunk = None;
    layout
}

fn frozen_plan(trained: &Trained, model: Arc<Model>, layout: Layout) -> Result<Plan> {
    let training = vec![None; model.params().len()];
    let of_trained = &trained.runner.runtime.plan;
    let mut plan = Plan::new(
        model,
        layout,
        of_trained.seed,
        training,
        trained.mesh.world.rank(),
    )?;
    plan.is_exact = of_trained.is_exact;
    Ok(plan)
}

fn load_other(
    trained: &Trained,
    model: &Arc<Model>,
    weights: &Weights,
) -> Result<(Plan, Arc<WeightStore>)> {
    let layout = layout_of_other(&trained.runner.runtime.plan.layout);
    let mut plan = frozen_plan(trained, model.clone(), layout)?;
    plan.narrowed = narrowed(model.params().iter(), trained.precision);

    let rules = LoadRules {
        budget: trained.rules.budget,
        ..LoadRules::default()
    };
    let stores = Stores::new(trained.runner.kernels.clone());
    checkpoint::load(weights, &rules, &plan, trained.mesh, &stores)?;
    Ok((plan, stores.weights))
}

fn first_weights(trained: &Trained, is_in_checkpoint: bool) -> Result<FirstWeights> {
    let runtime = &trained.runner.runtime;
    let plan = &runtime.plan;

    // Both stores hold the same buffers, until an update copies those that it changes.
    let store = WeightStore::new(trained.runner.kernels.clone());
    for &param in plan.placements.keys() {
        store.set_stored(param, runtime.weights.stored(param));
    }

    let mut changed: BTreeSet<usize> = (0..plan.training.len())
        .filter(|&param| plan.trains(param))
        .collect();
    if is_in_checkpoint {
        changed.extend(checkpoint::load_first_values(
            trained.weights,
            trained.rules,
            plan,
            trained.mesh,
            &store,
        )?);
    }
    Ok(FirstWeights {
        store: Arc::new(store),
        changed: Arc::new(changed),
    })
}

/// Those of the `frozen` parameters that need no `f32` values, since products round them anyway.
pub(super) fn narrowed<'a>(
    frozen: impl Iterator<Item = &'a Param>,
    precision: Precision,
) -> BTreeSet<usize> {
    let is_rounded = |param: &&Param| precision == Precision::Bf16 && param.is_multiplied();
    frozen.filter(is_rounded).map(Param::index).collect()
}
