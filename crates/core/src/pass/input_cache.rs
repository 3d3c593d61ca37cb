//! The tensors that a pass makes from its batch: tokens, positions, masks and dropout keys.
//!
//! Everything that goes from the host to a device during a pass must come through this cache. The
//! cache stores each tensor with its recipe, so a captured GPU graph can be replayed on another
//! batch: the engine runs the recipes again, and copies the results into the graph's tensors.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use burn::Tensor;
use burn::tensor::{Device, Int, TensorData};

use super::term::Counts;
use crate::Batch;

/// All that may differ between two passes over batches of one shape.
#[derive(Clone, Copy)]
pub struct StepInputs<'a> {
    /// The micro-batch.
    pub batch: &'a Batch,
    /// The size of the global batch that the micro-batch belongs to.
    pub counts: Counts,
    /// The run's seed.
    pub seed: u64,
    /// The step, from 1.
    pub step: u64,
    /// The passes over the data before this step.
    pub epoch: f64,
}

/// A flat tensor that was made from the [`StepInputs`].
#[derive(Clone, Debug)]
pub enum CachedInput {
    /// Of `f32`.
    Floats(Tensor<1>),
    /// Of `i32`.
    Ints(Tensor<1, Int>),
}

type Recipe = Box<dyn Fn(StepInputs, &Device) -> CachedInput + Send>;

struct Entry {
    tensor: CachedInput,
    recipe: Recipe,
}

/// Each tensor that a pass has asked for, by name, with the recipe that makes the tensor again.
#[derive(Default)]
pub struct InputCache {
    entries: RefCell<HashMap<String, Entry>>,
    /// Whether the model has read the step as a number, which a captured graph could not update.
    step_was_read: Cell<bool>,
}

impl InputCache {
    /// `name` must tell apart all recipes, and the values that they capture.
    fn get_or_make(
        &self,
        name: String,
        inputs: StepInputs,
        device: &Device,
        recipe: Recipe,
    ) -> CachedInput {
        let mut entries = self.entries.borrow_mut();
        let entry = entries.entry(name).or_insert_with(|| Entry {
            tensor: recipe(inputs, device),
            recipe,
        });
        entry.tensor.clone()
    }

    pub(crate) fn floats(
        &self,
        name: String,
        inputs: StepInputs,
        device: &Device,
        recipe: impl Fn(StepInputs) -> Vec<f32> + Send + 'static,
    ) -> Tensor<1> {
        let recipe = move |inputs: StepInputs, device: &Device| {
            CachedInput::Floats(Tensor::from_data(flat(recipe(inputs)), device))
        };
        match self.get_or_make(name, inputs, device, Box::new(recipe)) {
            CachedInput::Floats(tensor) => tensor,
            CachedInput::Ints(tensor) => tensor.float(),
        }
    }

    pub(crate) fn ints(
        &self,
        name: String,
        inputs: StepInputs,
        device: &Device,
        recipe: impl Fn(StepInputs) -> Vec<i32> + Send + 'static,
    ) -> Tensor<1, Int> {
        let recipe = move |inputs: StepInputs, device: &Device| {
            CachedInput::Ints(Tensor::from_data(flat(recipe(inputs)), device))
        };
        match self.get_or_make(name, inputs, device, Box::new(recipe)) {
            CachedInput::Floats(tensor) => tensor.int(),
            CachedInput::Ints(tensor) => tensor,
        }
    }

    /// Each cached tensor, paired with what its recipe makes from other `inputs`.
    pub fn rebuild(&self, inputs: StepInputs, device: &Device) -> Vec<(CachedInput, CachedInput)> {
        self.entries
            .borrow()
            .values()
            .map(|entry| (entry.tensor.clone(), (entry.recipe)(inputs, device)))
            .collect()
    }

    /// Whether the model has asked for the step's number.
    pub fn depends_on_step(&self) -> bool {
        self.step_was_read.get()
    }

    pub(crate) fn note_step_was_read(&self) {
        self.step_was_read.set(true);
    }
}

fn flat<E: burn::tensor::Element>(values: Vec<E>) -> TensorData {
    let len = values.len();
    TensorData::new(values, [len])
}
