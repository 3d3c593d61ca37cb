use std::sync::Arc;

use ashloom_core::engine::{Arithmetic, Precision, Runtime, host};
use ashloom_core::{Model, Optimizer, Param};

use crate::comm::{Communicator, Group};
use crate::device::Found;
use crate::graphs::{self, Graphs};
use crate::hooks::Hooks;
use crate::mesh::Mesh;
use crate::pipeline::Stages;
use crate::runtime::RankRuntime;
use crate::{
    DeviceChoice, Engine, Error, Job, Layout, LoadRules, MicroStepHook, Result, Schedule, Shard, WeightReader, Weights,
};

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
        Self { optimizer, lr_scale: 1.0, weight_decay }
    }
}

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
    fused: bool,
    precision: Precision,
    device: DeviceChoice,
    may_share_devices: bool,
    graphs: bool,
}

impl Engine {
    /// Starts the settings of an engine with fresh weights from seed 0, all of them frozen.
    pub fn builder(model: impl Into<Arc<Model>>, layout: Layout) -> EngineBuilder {
        let model = model.into();
        let (training, weights, rules) = (vec![None; model.params().len()], Weights::Fresh, LoadRules::default());
        EngineBuilder {
            model,
            layout,
            seed: 0,
            training,
            weights,
            rules,
            hooks: Vec::new(),
            schedule: None,
            fused: true,
            precision: Precision::default(),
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
        Self { training: self.model.params().iter().map(training).collect(), ..self }
    }

    /// Where the first weights come from.
    pub fn weights(self, weights: Weights, rules: LoadRules) -> Self {
        Self { weights, rules, ..self }
    }

    /// Adds a hook.
    pub fn hook(mut self, hook: Arc<dyn MicroStepHook>) -> Self {
        self.hooks.push(hook);
        self
    }

    /// Trains by a schedule of your own, in place of the layout's.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Where to compute; by default on the CPU.
    pub fn device(self, device: DeviceChoice) -> Self {
        Self { device, ..self }
    }

    /// The precision of products and kept activations; by default `f32`.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Lets several ranks use one GPU, which is otherwise taken for a mistake.
    pub fn share_devices(self) -> Self {
        Self { may_share_devices: true, ..self }
    }

    /// Captures each chunk's forward and backward work on a GPU once, and replays it from then on.
    ///
    /// The model's code then runs only during the capture, so it must not depend on anything but its tensors.
    pub fn graphs(self) -> Self {
        Self { graphs: true, ..self }
    }

    /// Uses the portable definitions of all operations in place of the CPU kernels. Slow; for checking them.
    #[doc(hidden)]
    pub fn portable(self) -> Self {
        Self { fused: false, ..self }
    }

    /// Checks, without starting any rank, that the layout suits the model, that stored weights belong to it, and that
    /// there are devices.
    pub fn check(&self) -> Result<()> {
        self.check_layout()?;
        if !self.device.is_cpu() {
            let job = Job::current()?;
            let ranks_here = if job.processes() > 1 { job.here().len() } else { self.layout.ranks() };
            self.device.check(ranks_here, self.may_share_devices)?.check(self.precision)?;
        }
        WeightReader::open(&self.model, &self.weights, &self.rules, self.seed).map(drop)
    }

    fn check_layout(&self) -> Result<()> {
        let layout = &self.layout;
        layout.check(&self.model)?;
        if self.graphs {
            graphs::check(layout, self.schedule.as_ref(), self.device)?;
        }
        if let Some(schedule) =
            self.schedule.as_ref().filter(|own| (own.stages(), own.chunks()) != (layout.pp, layout.chunks()))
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
        let Self { model, layout, seed, training, schedule: custom_schedule, .. } = self.clone();
        if world.size() != layout.ranks() {
            return Err(Error::Layout(format!(
                "{layout} needs {} ranks, but there are {}",
                layout.ranks(),
                world.size()
            )));
        }
        let hooks = Hooks { rank: world.rank(), all: self.hooks.iter().cloned().collect() };
        let stages = Stages::new(&layout, &model)?;
        let (found, world) = self.device.connect(self.may_share_devices, world)?;
        found.check(self.precision)?;
        let Found { device, name: device_name, .. } = found;
        let mesh = Mesh::new(Group::new("world", world, hooks.clone(), device.clone()), &layout, &model, &stages)?;
        let trainable: Vec<bool> = training.iter().map(Option::is_some).collect();
        let first_trainable_part =
            model.parts().iter().take_while(|part| !part.params().iter().any(|&param| trainable[param])).count();
        let runtime = Arc::new(RankRuntime::new(layout.clone(), mesh.tensor.clone(), device, trainable));
        let own = model.params().iter().filter(|param| stages.holders(param).contains(&mesh.at.stage));
        let shards = own
            .map(|param| (param.index(), Shard::new(param, training[param.index()].clone(), &layout, &mesh)))
            .collect();

        let mut engine = Engine {
            arithmetic: Arithmetic {
                kernels: host::kernels_for(&runtime.device()).filter(|_| self.fused),
                precision: self.precision,
            },
            device_name,
            graphs: self.graphs.then(Graphs::default),
            updates: vec![0; training.len()],
            model,
            layout,
            seed,
            stages,
            mesh,
            hooks,
            runtime,
            shards,
            training,
            first_trainable_part,
            saving: None,
            steps_run: 0,
            custom_schedule,
        };
        engine.load(&self.weights, &self.rules)?;
        Ok(engine)
    }
}
