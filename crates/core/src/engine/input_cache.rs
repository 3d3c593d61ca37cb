//! The tensors that a pass makes from its batch. All that goes from the host to a device during a pass comes through
//! here, so that a captured graph can be given another batch.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use burn::Tensor;
use burn::tensor::{Device, Int, TensorData};

use super::Counts;
use crate::Batch;

/// All that may differ between two passes over batches of one shape.
#[derive(Clone, Copy)]
pub struct StepInputs<'a> {
    /// The micro-batch.
    pub batch: &'a Batch,
    /// The size of the global batch that it belongs to.
    pub counts: Counts,
    /// The run's seed.
    pub seed: u64,
    /// The step, from 1.
    pub step: u64,
}

/// A flat tensor that was made from the facts.
#[derive(Clone, Debug)]
pub enum CachedInput {
    /// Of `f32`.
    Floats(Tensor<1>),
    /// Of `i32`.
    Ints(Tensor<1, Int>),
}

type Recipe = Box<dyn Fn(StepInputs, &Device) -> CachedInput + Send>;

/// Each tensor that a pass has asked for, by name, with the way to make it again.
#[derive(Default)]
pub struct InputCache {
    made: RefCell<HashMap<String, (CachedInput, Recipe)>>,
    /// Whether the model was told the step as a number, which no later batch can change in a graph.
    pub(crate) told_step: Cell<bool>,
}

impl InputCache {
    /// `name` must tell apart all recipes, and the values that they capture.
    fn get(
        &self,
        name: String,
        inputs: StepInputs,
        device: &Device,
        recipe: Recipe,
    ) -> CachedInput {
        match self.made.borrow_mut().entry(name) {
            Entry::Occupied(entry) => entry.get().0.clone(),
            Entry::Vacant(entry) => entry.insert((recipe(inputs, device), recipe)).0.clone(),
        }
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
        match self.get(name, inputs, device, Box::new(recipe)) {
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
        match self.get(name, inputs, device, Box::new(recipe)) {
            CachedInput::Floats(tensor) => tensor.int(),
            CachedInput::Ints(tensor) => tensor,
        }
    }

    /// Each tensor in use, with what it would be for other facts.
    pub fn rebuild(&self, inputs: StepInputs, device: &Device) -> Vec<(CachedInput, CachedInput)> {
        self.made
            .borrow()
            .values()
            .map(|(old, recipe)| (old.clone(), recipe(inputs, device)))
            .collect()
    }

    /// Whether the model has asked for the step's number.
    pub fn depends_on_step(&self) -> bool {
        self.told_step.get()
    }
}

fn flat<E: burn::tensor::Element>(values: Vec<E>) -> TensorData {
    let len = values.len();
    TensorData::new(values, [len])
}
