//! Each chunk's forward and backward work, captured once on a GPU and then replayed.
//!
//! A replay overwrites its buffers, while a pipeline has several micro-batches under way. So the forward graph keeps
//! nothing, and the backward graph runs the forward pass again from the chunk's input. Graphs have buffers of their
//! own for everything, so capturing changes no state of the run.

mod capture;
mod work;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, PoisonError};

use ashloom_core::engine::{Activations, GradientPlacement, Runtime, StepInputs};
use burn::Tensor;
use capture::{Graph, copy_of, overwrite};
use work::{Buffers, ChunkWork, Results};

use crate::device::Backend;
use crate::runtime::RankRuntime;
use crate::state::WeightStore;
use crate::{DeviceChoice, Engine, Error, Job, Layout, Result, Schedule, ScheduleKind, Work};

/// Each needs memory for all of its activations.
const MOST_SHAPES: usize = 8;

/// The rows and length of a micro-batch, and its fields with their lengths.
type Shape = (usize, usize, Vec<(String, usize)>);

#[derive(Default)]
pub(crate) struct Graphs(Mutex<State>);

type Captured = (Graph, Arc<Mutex<Buffers>>);

#[derive(Default)]
struct State {
    /// By chunk, whether it is the backward one, and shape.
    captured: HashMap<(usize, bool, Shape), Captured>,
    /// By parameter: the copy that graphs read, and the engine's step at which it was made.
    weights: HashMap<usize, (Tensor<1>, u64)>,
}

pub(crate) fn check(
    layout: &Layout,
    schedule: Option<&Schedule>,
    device: DeviceChoice,
) -> Result<()> {
    let splits_backward =
        schedule.map_or(layout.schedule == ScheduleKind::ZeroBubble, |schedule| {
            (0..schedule.stages())
                .flat_map(|stage| schedule.actions(stage))
                .any(|action| action.work == Work::BackwardInput)
        });
    let (what, remedy) = match () {
        () if layout.tp > 1 => (
            "tensor parallelism, which communicates within a block",
            "use tp 1",
        ),
        () if layout.zero == 3 => (
            "ZeRO 3, which gathers weights within a chunk",
            "use ZeRO 2 or less",
        ),
        () if splits_backward => (
            "a zero-bubble schedule, which splits the backward pass",
            "use 1f1b or interleaved",
        ),
        () if device.is_cpu() => ("work on the CPU", "use --device wgpu or cuda"),
        // CubeCL captures in CUDA's global mode, in which a wait or an allocation on any other thread spoils the capture.
        () if device.backend == Backend::Cuda && layout.ranks() > Job::current()?.processes() => (
            "on CUDA while other ranks work in the same process",
            "start the ranks with mpirun or srun",
        ),
        () => return Ok(()),
    };
    Err(Error::Layout(format!(
        "graphs cannot capture {what}; {remedy}, or leave out --graphs"
    )))
}

impl Graphs {
    /// The chunk's output for `input`; or with `gradients` of that output, those of the input, while those of the
    /// weights are added to the engine's. The chunk's weights must be gathered.
    pub(crate) fn run(
        &self,
        engine: &Engine,
        chunk: usize,
        inputs: StepInputs,
        input: Activations,
        gradients: Option<Vec<Tensor<3>>>,
    ) -> Result<Results> {
        let (state, device) = (
            &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner),
            engine.device(),
        );
        let runtime = engine.runtime();
        let parts = engine.plan.stages.parts_of(chunk);
        let params = || {
            engine.model().parts()[parts.clone()]
                .iter()
                .flat_map(|part| part.params())
                .copied()
        };
        for param in params() {
            let current = || runtime.value(&engine.model().params()[param]);
            match state.weights.entry(param) {
                Entry::Vacant(entry) => {
                    drop(entry.insert((copy_of(&current()?), engine.steps_run)))
                }
                Entry::Occupied(entry) if entry.get().1 == engine.steps_run => {}
                Entry::Occupied(mut entry) => {
                    overwrite(&entry.get().0, current()?);
                    entry.get_mut().1 = engine.steps_run;
                }
            }
        }

        let fields = inputs.batch.samples()[0]
            .fields
            .iter()
            .map(|(name, values)| (name.clone(), values.len()));
        let key = (
            chunk,
            gradients.is_some(),
            (
                inputs.batch.rows().len(),
                inputs.batch.seq_len(),
                fields.collect(),
            ),
        );
        if !state.captured.contains_key(&key) {
            if state
                .captured
                .keys()
                .filter(|other| (other.0, other.1) == (key.0, key.1))
                .count()
                == MOST_SHAPES
            {
                return Err(Error::Layout(format!(
                    "graphs cannot capture more than {MOST_SHAPES} shapes of micro-batch; pad them, or leave out --graphs"
                )));
            }
            let weights = Arc::new(WeightStore::new(engine.kernels.clone()));
            for param in params() {
                weights.set_gathered(param, Some(state.weights[&param].0.clone()));
            }
            let runtime = RankRuntime {
                weights,
                gradients: Arc::default(),
                ..runtime.clone()
            };
            let buffers = Arc::new(Mutex::new(Buffers::like(&input, gradients.as_deref())));
            let work = ChunkWork::new(engine, parts.clone(), runtime, inputs, buffers.clone());
            state
                .captured
                .insert(key.clone(), (Graph::capture(&device, work)?, buffers));
        }
        let Some((graph, buffers)) = state.captured.get_mut(&key) else {
            unreachable!("it was just captured")
        };
        buffers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .refill(inputs, &device, input, gradients);
        let mut results = graph.replay()?;
        for (param, gradient) in std::mem::take(&mut results.of_weights) {
            let add = move |sum: Option<Tensor<1>>| {
                Ok(sum.map_or_else(|| copy_of(&gradient), |sum| sum + gradient.clone()))
            };
            engine
                .gradients
                .add(param, GradientPlacement::Replicated, Box::new(add))?;
        }
        results
            .output
            .tensors
            .iter_mut()
            .for_each(|tensor| *tensor = copy_of(tensor));
        results
            .terms
            .iter_mut()
            .for_each(|term| term.sum = copy_of(&term.sum));
        Ok(results)
    }
}
