//! A node on Burn's tape whose backward pass is a closure over ordinary, untracked tensors.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::Tensor;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops};
use burn::backend::{Autodiff, Backend, DispatchKindConversion, DispatchTensor, Flex};

use crate::kernels::SavedTensor;
use crate::{Context, Error, Result};

/// The gradient of each input. `None` is allowed for one that [`Op::tracks`] denies, or that gets one from elsewhere.
pub(crate) type InputGradients<const N: usize> = Result<[Option<Tensor<3>>; N]>;

/// An operation between reading its inputs and recording its output.
pub(crate) struct Op<const N: usize> {
    /// `None` if no gradient will be needed.
    parents: Option<[NodeGuard; N]>,
    tracked: [bool; N],
}

/// Calls a generic function with the backend that a tensor is on. All GPUs are one backend.
macro_rules! on_backend_of {
    ($tensor:expr, $function:ident $(::<$count:ident>)? ($($argument:expr),*)) => {
        match $tensor.device().without_autodiff() {
            #[cfg(feature = "gpu")]
            device if device != burn::tensor::Device::flex() => $function::<burn::backend::Cube $(, $count)?>($($argument),*),
            _ => $function::<Flex $(, $count)?>($($argument),*),
        }
    };
}

fn primitive<B: Backend>(tensor: Tensor<3>) -> B::FloatTensorPrimitive
where
    DispatchTensor: DispatchKindConversion<B>,
{
    tensor
        .try_into_primitive::<B>()
        .expect("an operation's tensors are on one device, without Burn's own checkpointing")
}

fn node_on<B: Backend>(tensor: Tensor<3>) -> NodeGuard
where
    DispatchTensor: DispatchKindConversion<Autodiff<B>>,
{
    primitive::<Autodiff<B>>(tensor.autodiff()).into_parts().1
}

fn node_of(tensor: Tensor<3>) -> NodeGuard {
    on_backend_of!(tensor, node_on(tensor))
}

fn record<B: Backend, const N: usize>(
    node: Node<N>,
    parents: [NodeGuard; N],
    output: Tensor<3>,
) -> Tensor<3>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let prepared = Backward::<B, N>::prepare::<NoCheckpointing>(node, parents);
    Tensor::from_primitive::<Autodiff<B>>(
        prepared.compute_bound().stateless(primitive::<B>(output)),
    )
}

impl<const N: usize> Op<N> {
    /// Returns the inputs untracked. `trains` is the context if the operation has a parameter to train, in which case
    /// it is recorded even when no input is tracked.
    pub(crate) fn begin(
        inputs: [Tensor<3>; N],
        trains: Option<&Context>,
    ) -> (Self, [Tensor<3>; N]) {
        let tracked = inputs.each_ref().map(Tensor::is_tracked);
        let parents = match trains.and_then(|ctx| ctx.anchor.as_ref()) {
            _ if tracked.contains(&true) => Some(inputs.clone().map(node_of)),
            Some(anchor) => Some(std::array::from_fn(|_| node_of(anchor.clone()))),
            None => None,
        };
        (Self { parents, tracked }, inputs.map(Tensor::inner))
    }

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

    pub(crate) fn finish(
        self,
        output: Tensor<3>,
        backward: impl FnOnce(Tensor<3>) -> InputGradients<N> + Send + 'static,
    ) -> Tensor<3> {
        let Some(parents) = self.parents else {
            return output;
        };
        let node = Node {
            backward: Box::new(backward),
            tracked: self.tracked,
        };
        on_backend_of!(output, record::<N>(node, parents, output))
    }
}

struct Node<const N: usize> {
    backward: Box<dyn FnOnce(Tensor<3>) -> InputGradients<N> + Send>,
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
        let gradient = Tensor::from_primitive::<B>(grads.consume::<B>(&ops.node));
        // Burn's backward pass cannot return an error, so one unwinds (without a panic message) to `backward` below.
        let gradients =
            (self.backward)(gradient).unwrap_or_else(|error| resume_unwind(Box::new(error)));
        for ((parent, gradient), tracked) in
            ops.parents.into_iter().zip(gradients).zip(self.tracked)
        {
            if let (Some(parent), Some(gradient), true) = (parent, gradient, tracked) {
                grads.register::<B>(parent.id, primitive::<B>(gradient));
            }
        }
    }
}

/// Burn's backward pass, with the errors of our own operations.
pub(crate) fn backward(root: Tensor<3>) -> Result<burn::tensor::Gradients> {
    catch_unwind(AssertUnwindSafe(|| root.backward())).map_err(|payload| {
        match payload.downcast::<Error>() {
            Ok(error) => *error,
            Err(panic) => resume_unwind(panic),
        }
    })
}
