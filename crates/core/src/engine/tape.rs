//! The backward pass of consecutive parts, as one graph of Burn's.
//!
//! After each call of its `backward`, Burn goes through every live node in the process. A call for each
//! part would therefore take time in the square of the number of blocks. So the parts are chained, and
//! the engine gets its turn between them from within the one call.
//!
//! Burn runs nodes in the order of their depth, the deepest first. Each part hangs between two nodes
//! that carry no gradient and only fix that order:
//!
//! ```text
//! … root ── gate ─┬─ inputs ─┬─ the part's own nodes ── seeds ── root ── gate …
//!                 └─ anchor ─┘
//! ```
//!
//! Going backward, the *seeds* give the part's outputs their gradients, and the *inputs* collect those
//! that arrive. The *gate* runs when the whole part has. It hands the collected gradients on to the
//! earlier part's seeds, and calls the engine.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::Tensor;
use burn::tensor::{DType, Device};

use crate::ops::custom::{self, Op, placeholder};
use crate::{Error, Result};

/// Called with the index of each part, when its backward pass has ended.
type AfterPart = Box<dyn FnMut(usize) -> Result<()> + Send>;

/// What the nodes of one tape share during its backward pass.
#[derive(Default)]
struct Relay {
    /// The gradients of the outputs of the part that runs, until its seeds take them.
    grad_outputs: Vec<Option<Tensor<3>>>,
    /// The gradients that have reached that part's inputs, each with the input's number.
    grad_inputs: Vec<(usize, Tensor<3>)>,
    after_part: Option<AfterPart>,
}

#[derive(Clone, Default)]
struct SharedRelay(Arc<Mutex<Relay>>);

impl SharedRelay {
    fn lock(&self) -> MutexGuard<'_, Relay> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What consecutive parts recorded for their backward pass.
#[derive(Default)]
pub struct Tape {
    /// The root of each part. Only the last is needed, but Burn searches a graph for a node that is
    /// still held, and with one in each part that search is short.
    roots: Vec<Tensor<3>>,
    relay: SharedRelay,
}

impl Tape {
    /// Whether no part has been recorded.
    pub fn is_empty(&self) -> bool {
        self.roots.is_empty()
    }

    /// Takes the gradient of each output of the last part, and hands the parameters' gradients to the
    /// runtime. Returns the gradient of each input of the first part, if those were recorded.
    ///
    /// `after_part` is called with the index of each part, before any work on the part before it.
    pub fn backward(
        mut self,
        grad_outputs: Vec<Tensor<3>>,
        after_part: impl FnMut(usize) -> Result<()> + Send + 'static,
    ) -> Result<Vec<Tensor<3>>> {
        let Some(root) = self.roots.pop() else {
            return Ok(grad_outputs);
        };
        self.roots.clear();
        *self.relay.lock() = Relay {
            grad_outputs: grad_outputs.into_iter().map(Some).collect(),
            grad_inputs: Vec::new(),
            after_part: Some(Box::new(after_part)),
        };

        let result = custom::backward(root);
        // The last gate has left the result where the seeds of an earlier part would find it.
        let relay = mem::take(&mut *self.relay.lock());
        result?;
        Ok(relay.grad_outputs.into_iter().flatten().collect())
    }

    /// Frees what was recorded, without a backward pass.
    pub fn discard(self) -> Result<()> {
        let Some(device) = self.roots.first().map(Tensor::device) else {
            return Ok(());
        };
        drop(self);
        // Burn frees the nodes that nothing holds only at the end of a backward pass, so this runs an empty one.
        custom::backward(after([placeholder(&device).autodiff().require_grad()]))
    }

    /// Starts to record part `index`, and replaces each of `inputs` by a tracked tensor.
    pub(super) fn begin_part(
        &mut self,
        index: usize,
        inputs: &mut [Tensor<3>],
        device: &Device,
    ) -> Recording<'_> {
        let earlier_root = match self.roots.last() {
            Some(root) => root.clone(),
            None => placeholder(device).autodiff().require_grad(),
        };
        let gate = gate(earlier_root, index, inputs, self.relay.clone());

        for (number, input) in inputs.iter_mut().enumerate() {
            let relay = self.relay.clone();
            let (op, _) = Op::begin([gate.clone()]);
            *input = op.finish(input.clone(), move |grad_input| {
                relay.lock().grad_inputs.push((number, grad_input));
                Ok([None])
            });
        }
        Recording { tape: self, gate }
    }
}

/// A part that is being recorded.
pub(super) struct Recording<'a> {
    tape: &'a mut Tape,
    gate: Tensor<3>,
}

impl Recording<'_> {
    /// The parent of operations that have parameters but no tracked input.
    pub(super) fn anchor(&self) -> Tensor<3> {
        after([self.gate.clone()])
    }

    /// `losses` are tracked, and each is already multiplied by its weight in the global loss.
    pub(super) fn end(self, outputs: &[Tensor<3>], losses: Vec<Tensor<1>>) {
        let value = self.gate.clone().inner();
        let mut root = self.gate;

        for (number, output) in outputs
            .iter()
            .enumerate()
            .filter(|(_, output)| output.is_tracked())
        {
            let relay = self.tape.relay.clone();
            let (op, _) = Op::begin([output.clone()]);
            let seed = op.finish_without_gradient(value.clone(), move || {
                match relay
                    .lock()
                    .grad_outputs
                    .get_mut(number)
                    .and_then(Option::take)
                {
                    Some(grad_output) => Ok([Some(grad_output)]),
                    None => Err(Error::Engine("an output was given no gradient".into())),
                }
            });
            root = after([root, seed]);
        }

        for loss in losses {
            let (op, [loss]) = Op::begin([loss.unsqueeze()]);
            let seed =
                op.finish_without_gradient(value.clone(), move || Ok([Some(loss.ones_like())]));
            root = after([root, seed]);
        }
        self.tape.roots.push(root);
    }
}

/// A node that is deeper than its `parents` and does nothing.
fn after<const N: usize>(parents: [Tensor<3>; N]) -> Tensor<3> {
    let (op, values) = Op::begin(parents);
    op.finish_without_gradient(values[0].clone(), || Ok([const { None }; N]))
}

/// The node that runs after all others of part `index`, whose tracked inputs are `inputs`.
fn gate(
    earlier_root: Tensor<3>,
    index: usize,
    inputs: &[Tensor<3>],
    relay: SharedRelay,
) -> Tensor<3> {
    let forms: Vec<([usize; 3], DType)> = inputs
        .iter()
        .map(|input| (input.dims(), input.dtype()))
        .collect();
    let (op, [value]) = Op::begin([earlier_root]);
    let device = value.device();

    op.finish_without_gradient(value, move || {
        let mut relay = relay.lock();
        let mut gradients = vec![None; forms.len()];
        for (number, grad_input) in relay.grad_inputs.drain(..) {
            gradients[number] = Some(grad_input);
        }
        // No gradient reaches an input that the part did not use.
        for (gradient, (shape, dtype)) in gradients.iter_mut().zip(forms) {
            gradient.get_or_insert_with(|| Tensor::zeros(shape, (&device, dtype)));
        }
        relay.grad_outputs = gradients;

        if let Some(after_part) = &mut relay.after_part {
            after_part(index)?;
        }
        Ok([None])
    })
}
