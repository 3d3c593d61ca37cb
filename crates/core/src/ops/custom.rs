//! A node on Burn's tape whose backward pass is a closure over ordinary, untracked tensors.
//!
//! This is the only file that touches the internals of Burn's autodiff. Burn runs a node's backward
//! pass only if the node has a tracked parent, and parameters are not on the tape. So an operation
//! that trains a parameter but has no tracked input, such as an embedding, takes the context's
//! *anchor* as its parent: a tracked tensor that never gets a gradient.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::Tensor;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops};
use burn::backend::{Autodiff, Backend, DispatchKindConversion, DispatchTensor, Flex};
use burn::tensor::Device;

use crate::kernels::SavedTensor;
use crate::{Context, Error, Result};

/// The gradient of each input. `None` is allowed for an input that is not [tracked](Op::tracks), or
/// that gets a gradient from elsewhere.
pub(crate) type InputGradients<const N: usize> = Result<[Option<Tensor<3>>; N]>;

/// An operation on `N` inputs, between reading the inputs and recording the output.
pub(crate) struct Op<const N: usize> {
    /// `None` if no gradient will be needed.
    parents: Option<[NodeGuard; N]>,
    tracked: [bool; N],
}

impl<const N: usize> Op<N> {
    /// Starts an operation, and returns its inputs untracked.
    pub(crate) fn begin(inputs: [Tensor<3>; N]) -> (Self, [Tensor<3>; N]) {
        let tracked = inputs.each_ref().map(Tensor::is_tracked);
        let parents = tracked.contains(&true).then(|| inputs.clone().map(node_of));
        (Self { parents, tracked }, inputs.map(Tensor::inner))
    }

    /// [`Op::begin`] for an operation with parameters. If any of them `is_trained`, the operation
    /// is recorded even when no input is tracked.
    pub(crate) fn begin_with_params(
        ctx: &Context,
        inputs: [Tensor<3>; N],
        is_trained: bool,
    ) -> (Self, [Tensor<3>; N]) {
        let (mut op, inputs) = Self::begin(inputs);
        if is_trained
            && op.parents.is_none()
            && let Some(anchor) = &ctx.anchor
        {
            op.parents = Some(std::array::from_fn(|_| node_of(anchor.clone())));
        }
        (op, inputs)
    }

    /// Whether the input with this index needs a gradient.
    pub(crate) fn tracks(&self, input: usize) -> bool {
        self.tracked[input]
    }

    /// Sets `x` aside for the backward pass, in the pass's precision.
    pub(crate) fn save(&self, ctx: &Context, x: Tensor<3>) -> SavedTensor {
        if self.parents.is_some() {
            ctx.kernels().save(x)
        } else {
            SavedTensor::Tensor(x)
        }
    }

    /// Records `output` on the tape. `backward` turns the output's gradient into the gradients of
    /// the inputs; it is dropped at once if no gradient will be needed.
    pub(crate) fn finish(
        self,
        output: Tensor<3>,
        backward: impl FnOnce(Tensor<3>) -> InputGradients<N> + Send + 'static,
    ) -> Tensor<3> {
        self.record(output, BackwardFn::OfGradient(Box::new(backward)))
    }

    /// [`Op::finish`] for an output that gets no gradient, and matters only for its place on the tape.
    pub(crate) fn finish_without_gradient(
        self,
        output: Tensor<3>,
        backward: impl FnOnce() -> InputGradients<N> + Send + 'static,
    ) -> Tensor<3> {
        self.record(output, BackwardFn::Alone(Box::new(backward)))
    }

    fn record(self, output: Tensor<3>, backward: BackwardFn<N>) -> Tensor<3> {
        let Some(parents) = self.parents else {
            return output;
        };
        let node = Node {
            backward,
            tracked: self.tracked,
        };

        // All GPUs are one backend.
        #[cfg(feature = "gpu")]
        if !crate::host::is_cpu(&output.device()) {
            return record_on::<burn::backend::Cube, N>(node, parents, output);
        }
        record_on::<Flex, N>(node, parents, output)
    }
}

impl Op<1> {
    /// Starts an operation on a parameter alone. Its backward closure must return `[None]`.
    pub(crate) fn begin_without_inputs(ctx: &Context, is_trained: bool) -> Self {
        let anchor = ctx.anchor.as_ref().filter(|_| is_trained);
        Self {
            parents: anchor.map(|anchor| [node_of(anchor.clone())]),
            tracked: [false],
        }
    }
}

/// A tensor of one value that is never read, for a node that matters only for its place on the
/// tape.
pub(crate) fn placeholder(device: &Device) -> Tensor<3> {
    Tensor::empty([1, 1, 1], device)
}

/// Burn's backward pass from `root`, with the errors of our own operations.
pub(crate) fn backward(root: Tensor<3>) -> Result<()> {
    match catch_unwind(AssertUnwindSafe(|| root.backward())) {
        Ok(_) => Ok(()),
        Err(payload) => match payload.downcast::<Error>() {
            Ok(error) => Err(*error),
            Err(panic) => resume_unwind(panic),
        },
    }
}

enum BackwardFn<const N: usize> {
    OfGradient(Box<dyn FnOnce(Tensor<3>) -> InputGradients<N> + Send>),
    Alone(Box<dyn FnOnce() -> InputGradients<N> + Send>),
}

struct Node<const N: usize> {
    backward: BackwardFn<N>,
    tracked: [bool; N],
}

impl<const N: usize> fmt::Debug for Node<N> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Node")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Node<N>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let result = match self.backward {
            BackwardFn::OfGradient(backward) => {
                backward(Tensor::from_primitive::<B>(grads.consume::<B>(&ops.node)))
            }
            BackwardFn::Alone(backward) => backward(),
        };
        let grad_inputs = match result {
            Ok(grad_inputs) => grad_inputs,
            // Burn's backward pass cannot return an error. So the error unwinds, without a panic
            // message, to this module's `backward`.
            Err(error) => resume_unwind(Box::new(error)),
        };

        for (input, grad_input) in grad_inputs.into_iter().enumerate() {
            // The parent of an untracked input may be the anchor, which must get no gradient.
            if self.tracked[input]
                && let Some(parent) = &ops.parents[input]
                && let Some(grad_input) = grad_input
            {
                grads.register::<B>(parent.id, primitive::<B>(grad_input));
            }
        }
    }
}

fn node_of(tensor: Tensor<3>) -> NodeGuard {
    #[cfg(feature = "gpu")]
    if !crate::host::is_cpu(&tensor.device()) {
        return node_on::<burn::backend::Cube>(tensor);
    }
    node_on::<Flex>(tensor)
}

fn node_on<B: Backend>(tensor: Tensor<3>) -> NodeGuard
where
    DispatchTensor: DispatchKindConversion<Autodiff<B>>,
{
    let (_, node) = primitive::<Autodiff<B>>(tensor.autodiff()).into_parts();
    node
}

fn record_on<B: Backend, const N: usize>(
    node: Node<N>,
    parents: [NodeGuard; N],
    output: Tensor<3>,
) -> Tensor<3>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let prepared = Backward::<B, N>::prepare::<NoCheckpointing>(node, parents);
    let recorded = prepared.compute_bound().stateless(primitive::<B>(output));
    Tensor::from_primitive::<Autodiff<B>>(recorded)
}

fn primitive<B: Backend>(tensor: Tensor<3>) -> B::FloatTensorPrimitive
where
    DispatchTensor: DispatchKindConversion<B>,
{
    tensor
        .try_into_primitive::<B>()
        .expect("an operation's tensors are on one device, without Burn's own checkpointing")
}
