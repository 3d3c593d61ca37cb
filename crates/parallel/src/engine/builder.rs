use std::io::{self, Write};
use std::sync::Arc;

use ashloom_core::kernels::{FastPath, KernelChoice, Precision, Selected};
use ashloom_core::{Model, Param};

use crate::comm::{Communicator, Group};
use crate::graphs::{self, Graphs};
use crate::hooks::Hooks;
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::state::{GradientStore, OptimizerState, WeightStore};
use crate::{
    DeviceChoice, Engine, Error, Job, Layout, LoadRules, MicroStepHook, Result, Schedule, Shard,
    Training, WeightReader, Weights,
};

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
    hooks: Vec<Arc<dyn MicroStepHook>>,
    schedule: Option<Schedule>,
    kernels: KernelChoice,
    device: DeviceChoice,
    may_share_devices: bool,
    graphs: bool,
}

impl Engine {
    /// Starts the settings of an engine with fresh weights from seed 0, all of them frozen.
    pub fn builder(model: impl Into<Arc<Model>>, layout: Layout) -> EngineBuilder {
        let model = model.into();
        let (training, weights, rules) = (
            vec![None; model.params().len()],
            Weights::Fresh,
            LoadRules::default(),
        );
        EngineBuilder {
            model,
            layout,
            seed: 0,
            training,
            weights,
            rules,
            hooks: Vec::new(),
            schedule: None,
            kernels: KernelChoice::default(),
            device: DeviceChoice::default(),
            may_share_devices: false,
            graphs: false,
        }
    }
}

impl EngineBuilder {
    /// The seed of fresh weights and of dropout.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How each parameter is trained; `None` freezes it, so that it has no gradient and no optimizer state.
    pub fn training(self, training: impl FnMut(&Param) -> Option<Training>) -> Self {
        Self {
            training: self.model.params().iter().map(training).collect(),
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

    /// Checks, without starting any rank, that the layout suits the model, that stored weights belong to it, and that
    /// there are devices.
    pub fn check(&self) -> Result<()> {
        self.check_layout()?;
        if !self.device.is_cpu() {
            let job = Job::current()?;
            let ranks_here = if job.processes() > 1 {
                job.here().len()
            } else {
                self.layout.ranks()
            };
            self.device
                .check(ranks_here, self.may_share_devices)?
                .check(self.kernels.precision)?;
        }
        WeightReader::open(&self.model, &self.weights, &self.rules, self.seed).map(drop)
    }

    fn check_layout(&self) -> Result<()> {
        let layout = &self.layout;
        layout.check(&self.model)?;
        if self.graphs {
            graphs::check(layout, self.schedule.as_ref(), self.device)?;
        }
        if let Some(schedule) = self
            .schedule
            .as_ref()
            .filter(|own| (own.stages(), own.chunks()) != (layout.pp, layout.chunks()))
        {
            let (stages, chunks) = (schedule.stages(), schedule.chunks());
            return Err(Error::Layout(format!(
                "the schedule has {stages} stages and {chunks} chunks, which is not {layout}"
            )));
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
        let plan = Arc::new(Plan::new(
            self.model.clone(),
            layout.clone(),
            self.seed,
            self.training.clone(),
            rank,
        )?);

        let (found, world) = self
            .device
            .connect(self.may_share_devices, &self.kernels, world)?;
        found.check(self.kernels.precision)?;
        found.check_buffers(&plan)?;
        let Selected {
            kernels,
            mut fast_paths,
            warnings,
        } = found.select_kernels(&self.kernels, self.head_dim())?;
        // A program with its own loop has no log, and must not be slow without a word.
        for warning in &warnings {
            let _ = writeln!(io::stderr(), "warning: on rank {rank}, {warning}");
        }
        if !self.device.is_cpu() && world.carries(&found.device) {
            fast_paths.push(FastPath::Nccl);
        }

        let hooks = Hooks {
            rank,
            all: self.hooks.iter().cloned().collect(),
        };
        let mesh = Mesh::new(
            Group::new("world", world, hooks.clone(), found.device),
            &plan,
        )?;
        let weights = Arc::new(WeightStore::new(kernels.clone()));
        let gradients = Arc::new(GradientStore::default());
        let optimizer = Arc::new(OptimizerState::default());
        let shard = |&index: &usize| Shard {
            index,
            plan: plan.clone(),
            weights: weights.clone(),
            gradients: gradients.clone(),
            optimizer: optimizer.clone(),
        };
        let engine = Engine {
            shards: plan.placements.keys().map(shard).collect(),
            plan,
            mesh,
            weights,
            gradients,
            optimizer,
            kernels,
            fast_paths,
            warnings,
            device_name: found.name,
            graphs: self.graphs.then(Graphs::default),
            hooks,
            saving: None,
            steps_run: 0,
            custom_schedule: self.schedule.clone(),
        };
        engine.load(&self.weights, &self.rules)?;
        Ok(engine)
    }

    /// The size of the model's attention heads, if their axis has the usual name.
    fn head_dim(&self) -> Option<usize> {
        let mut axes = self.model.params().iter().flat_map(Param::axes);
        axes.find(|axis| axis.name() == "heads")
            .map(|axis| axis.width())
    }
}
