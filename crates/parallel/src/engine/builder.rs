//! The settings of an engine, and how each rank makes its parts from them.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ashloom_core::kernels::{FastPath, KernelChoice, Precision};
use ashloom_core::{Model, Objective, Param};
use ashloom_store::Dtype;

use super::exact;
use super::frozen::{FrozenModel, Trained, narrowed};
use super::parts::{Compute, Engine};
use crate::bookkeeping::Summarizer;
use crate::checkpoint::{self, LoadRules, Saver, WeightReader, Weights};
use crate::comm::{Communicator, Group};
use crate::device::{DeviceChoice, Found};
use crate::error::{Error, Result};
use crate::graphs::{self, Graphs};
use crate::hooks::{Hooks, MicroStepHook, phase};
use crate::job::Job;
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::pipeline::{Executor, FrozenRunner};
use crate::plan::{BaseLink, Plan, Training};
use crate::runner::PartRunner;
use crate::runtime::RankRuntime;
use crate::schedule::Schedule;
use crate::state::{Shard, Stores};

/// The settings that all ranks build their [`Engine`] from.
#[derive(Clone)]
#[must_use]
pub struct EngineBuilder {
    model: Arc<Model>,
    layout: Layout,
    seed: u64,
    training: Vec<Option<Training>>,
    weights: Weights,
    rules: LoadRules,
    base: Option<BaseLink>,
    objective: Option<Arc<dyn Objective>>,
    frozen_model: FrozenModel,
    hooks: Vec<Arc<dyn MicroStepHook>>,
    schedule: Option<Schedule>,
    kernels: KernelChoice,
    device: DeviceChoice,
    may_share_devices: bool,
    graphs: bool,
    is_exact: bool,
    is_for_generation: bool,
}

impl Engine {
    /// Starts the settings of an engine with fresh weights from seed 0, all of them frozen.
    pub fn builder(model: impl Into<Arc<Model>>, layout: Layout) -> EngineBuilder {
        let model = model.into();
        EngineBuilder {
            training: vec![None; model.params().len()],
            model,
            layout,
            seed: 0,
            weights: Weights::Fresh,
            rules: LoadRules::default(),
            base: None,
            objective: None,
            frozen_model: FrozenModel::default(),
            hooks: Vec::new(),
            schedule: None,
            kernels: KernelChoice::default(),
            device: DeviceChoice::default(),
            may_share_devices: false,
            graphs: false,
            is_exact: false,
            is_for_generation: false,
        }
    }
}

impl EngineBuilder {
    /// The seed of fresh weights and of dropout.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How each parameter is trained; `None` freezes it, so that it has no gradient and no optimizer state.
    pub fn training(self, mut training: impl FnMut(&Param) -> Option<Training>) -> Self {
        let of_param = |param| Some(training(param)?.applied_to(param));
        Self {
            training: self.model.params().iter().map(of_param).collect(),
            ..self
        }
    }

    /// Where the first weights come from.
    pub fn weights(self, weights: Weights, rules: LoadRules) -> Self {
        Self {
            weights,
            rules,
            ..self
        }
    }

    /// Leaves frozen weights out of checkpoints, which name the model that has them instead.
    #[doc(hidden)]
    pub fn base(self, base: Option<BaseLink>) -> Self {
        Self { base, ..self }
    }

    /// Trains and evaluates by this loss, in place of the model's own.
    pub fn objective(self, objective: Arc<dyn Objective>) -> Self {
        Self {
            objective: Some(objective),
            ..self
        }
    }

    /// The frozen model of an objective that needs one; by default the trained model's first weights.
    pub fn frozen_model(self, frozen_model: FrozenModel) -> Self {
        Self {
            frozen_model,
            ..self
        }
    }

    /// Adds a hook.
    pub fn hook(mut self, hook: Arc<dyn MicroStepHook>) -> Self {
        self.hooks.push(hook);
        self
    }

    /// Trains by a schedule of your own, in place of the layout's.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self {
            schedule: Some(schedule),
            ..self
        }
    }

    /// Where to compute; by default on the CPU.
    pub fn device(self, device: DeviceChoice) -> Self {
        Self { device, ..self }
    }

    /// The precision of products and kept activations; by default `f32`.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.kernels.precision = precision;
        self
    }

    /// Switches off a fast GPU path, so that a slower and simpler one does its work.
    pub fn disable(mut self, path: FastPath) -> Self {
        self.kernels.disabled.insert(path);
        self
    }

    /// Lets several ranks use one GPU, which is otherwise taken for a mistake.
    pub fn share_devices(self) -> Self {
        Self {
            may_share_devices: true,
            ..self
        }
    }

    /// Captures each chunk's forward and backward work on a GPU once, and replays it from then on.
    ///
    /// The model's code then runs only during the capture, so it must not depend on anything but its tensors.
    pub fn graphs(self) -> Self {
        Self {
            graphs: true,
            ..self
        }
    }

    /// Makes every loss, gradient and weight the same bits under any `dp`, `pp`, ZeRO stage, schedule, micro-batch size,
    /// recomputation, thread count and transport.
    ///
    /// Each sequence then runs as a micro-batch of its own, and gradients are summed as 64-bit integers. The device, the
    /// precision, `tp`, `cp` and sequence parallelism must stay the same.
    #[doc(
        alias = "deterministic",
        alias = "reproducible",
        alias = "batch_invariant"
    )]
    pub fn exact(self) -> Self {
        Self {
            is_exact: true,
            ..self
        }
    }

    /// On the CPU, keeps frozen matrices that are stored in bf16 in that type. Generation waits for memory, so it then
    /// runs up to twice as fast, with the same arithmetic.
    #[doc(hidden)]
    pub fn for_generation(self) -> Self {
        Self {
            is_for_generation: true,
            ..self
        }
    }

    /// Uses the portable definitions of all operations in place of the fused kernels. Slow; for checking them.
    #[doc(hidden)]
    pub fn portable(mut self) -> Self {
        self.kernels.portable = true;
        self
    }

    /// Uses the fast GPU paths and NCCL without testing them first. For a driver that only records its calls.
    #[doc(hidden)]
    pub fn untested(mut self) -> Self {
        self.kernels.untested = true;
        self
    }

    /// Checks, without starting any rank, that the layout suits the model, that stored weights belong
    /// to it, and that there are devices.
    pub fn check(&self) -> Result<()> {
        self.check_layout()?;
        if !self.device.is_cpu() {
            let job = Job::current()?;
            let ranks_here = if job.processes() > 1 {
                job.here().len()
            } else {
                self.layout.ranks()
            };
            let found = self.device.check(ranks_here, self.may_share_devices)?;
            found.check(self.kernels.precision)?;
        }
        WeightReader::open(&self.model, &self.weights, &self.rules, self.seed)?;
        if let Some(FrozenModel::Other(model, weights)) = self.needed_frozen_model() {
            WeightReader::open(model, weights, &LoadRules::default(), self.seed)?;
        }
        Ok(())
    }

    /// Builds this rank's engine, creating or reading only its own shards.
    pub fn build(&self, world: Arc<dyn Communicator>) -> Result<Engine> {
        self.check_layout()?;
        let layout = &self.layout;
        if world.size() != layout.ranks() {
            return Err(Error::Layout(format!(
                "{layout} needs {} ranks, but there are {}",
                layout.ranks(),
                world.size()
            )));
        }
        let rank = world.rank();
        let mut plan = Plan::new(
            self.model.clone(),
            layout.clone(),
            self.seed,
            self.training.clone(),
            rank,
        )?;
        if let Some(base) = &self.base {
            let in_base = base.params.iter().map(|&param| &self.model.params()[param]);
            plan.narrowed = narrowed(in_base, self.kernels.precision);
            plan.base = Some(base.clone());
        }
        if self.keeps_bf16() {
            plan.narrowed = self.kept_in_bf16()?;
            plan.keeps_narrow = true;
        }
        plan.is_exact = self.is_exact;
        let plan = Arc::new(plan);

        let (found, world) = self
            .device
            .connect(self.may_share_devices, &self.kernels, world)?;
        let compute = self.choose_kernels(&found, &plan, &*world)?;
        let hooks = Hooks::new(rank, &self.hooks);
        let mesh = Mesh::new(
            Group::new("world", world, hooks.clone(), found.device),
            &plan,
        )?;

        let mut stores = Stores::new(compute.kernels.clone());
        phase!(
            hooks,
            "load",
            checkpoint::load(&self.weights, &self.rules, &plan, &mesh, &stores)
        )?;

        let runtime = RankRuntime {
            plan: plan.clone(),
            tensor_group: mesh.tensor.clone(),
            context_group: mesh.context.clone(),
            expert_group: mesh.experts.clone(),
            weights: stores.weights.clone(),
            gradients: stores.gradients.clone(),
        };
        let runner = PartRunner {
            runtime: Arc::new(runtime),
            kernels: compute.kernels.clone(),
            objective: self.objective.clone(),
        };
        let mut frozen = None;
        if let Some(frozen_model) = self.needed_frozen_model() {
            let trained = Trained {
                runner: &runner,
                mesh: &mesh,
                weights: &self.weights,
                rules: &self.rules,
                precision: self.kernels.precision,
            };
            frozen = Some(FrozenRunner {
                runner: phase!(hooks, "load", frozen_model.build(&trained, &mut stores))?,
                trained: stores.clone(),
            });
        }
        let graphs = self.graphs.then(Graphs::default);
        let shard_of = |&param: &usize| Shard::new(param, plan.clone(), stores.clone());

        Ok(Engine {
            executor: Executor::new(runner, frozen, hooks.clone(), graphs, self.schedule.clone()),
            summarizer: Summarizer::new(self.is_exact),
            saver: Saver::new(hooks.clone()),
            shards: plan.placements.keys().map(shard_of).collect(),
            plan,
            mesh: Arc::new(mesh),
            stores,
            hooks,
            compute,
            is_half_updated: false,
            weights_set: AtomicU64::new(0),
            epoch: 0.0,
        })
    }

    fn keeps_bf16(&self) -> bool {
        self.is_for_generation && self.device.is_cpu()
    }

    /// The indices of the frozen matrices that [`Self::for_generation`] keeps in bf16: those that are stored so, and
    /// whose kernels read that type.
    #[doc(hidden)]
    pub fn kept_in_bf16(&self) -> Result<BTreeSet<usize>> {
        if !self.keeps_bf16() {
            return Ok(BTreeSet::new());
        }
        let reader = WeightReader::open(&self.model, &self.weights, &self.rules, self.seed)?;
        let mut found = BTreeSet::new();
        for param in self.model.params() {
            let is_frozen = self.training[param.index()].is_none();
            let is_plain_matrix = param.is_multiplied() && param.experts().is_none();
            // The rows that a grown vocabulary adds are not stored.
            if is_frozen
                && is_plain_matrix
                && !self.rules.grow_vocabulary
                && reader.dtype(param)? == Dtype::Bf16
            {
                found.insert(param.index());
            }
        }
        Ok(found)
    }

    fn needed_frozen_model(&self) -> Option<&FrozenModel> {
        let objective = self.objective.as_ref()?;
        objective.needs_frozen_model().then_some(&self.frozen_model)
    }

    fn check_layout(&self) -> Result<()> {
        let layout = &self.layout;
        layout.check(&self.model)?;
        if let Some(frozen_model) = self.needed_frozen_model() {
            frozen_model.check(&self.model, layout)?;
            if self.graphs {
                return Err(Error::Layout(
                    "graphs cannot capture a frozen model; leave out --graphs".into(),
                ));
            }
        }
        if self.is_exact {
            exact::check(layout, self.graphs)?;
        }
        if self.graphs {
            graphs::check(&self.model, layout, self.schedule.as_ref(), self.device)?;
        }

        let Some(schedule) = &self.schedule else {
            return Ok(());
        };
        let stages = schedule.stages();
        let chunks = schedule.chunks();
        if stages != layout.pp || chunks != layout.chunks() {
            return Err(Error::Layout(format!(
                "the schedule has {stages} stages and {chunks} chunks, which is not {layout}"
            )));
        }
        Ok(())
    }

    /// Checks that the device can run the plan, and tests its fast paths.
    fn choose_kernels(
        &self,
        found: &Found,
        plan: &Plan,
        world: &dyn Communicator,
    ) -> Result<Compute> {
        found.check(self.kernels.precision)?;
        found.check_buffers(plan)?;
        let mut choice = self.kernels.clone();
        let is_frozen_sparse = matches!(self.needed_frozen_model(), Some(FrozenModel::Other(model, _)) if model.experts().is_some());
        if self.model.experts().is_none() && !is_frozen_sparse {
            // Testing a path takes time, since its kernels must be compiled.
            choice
                .disabled
                .extend([FastPath::Routing, FastPath::GroupedMatmul]);
        }
        if !self.is_exact {
            choice.disabled.insert(FastPath::FixedPoint);
        }
        let selected = found.select_kernels(&choice, self.head_dim())?;
        if let Some(warning) = selected.warnings.first().filter(|_| self.is_exact) {
            return Err(Error::Device(format!(
                "an exact run needs the same kernels on every rank, and {warning}"
            )));
        }
        // A program with its own loop has no log, and must not be slow without a word.
        for warning in &selected.warnings {
            let _ = writeln!(io::stderr(), "warning: on rank {}, {warning}", world.rank());
        }

        let mut fast_paths = selected.fast_paths;
        if !self.device.is_cpu() && world.carries(&found.device) {
            fast_paths.push(FastPath::Nccl);
        }
        Ok(Compute {
            kernels: selected.kernels,
            device_name: found.name.clone(),
            fast_paths,
            warnings: selected.warnings,
        })
    }

    /// The size of the model's attention heads, if their axis has the usual name.
    fn head_dim(&self) -> Option<usize> {
        // A projection to queries, keys and values together has wider entries than a head, and one
        // to gates has single values.
        let matrices = self
            .model
            .params()
            .iter()
            .filter(|param| param.is_multiplied());
        let heads = matrices
            .flat_map(Param::axes)
            .filter(|axis| axis.name() == "heads" && axis.width() > 1);
        heads.map(|axis| axis.width()).min()
    }
}
