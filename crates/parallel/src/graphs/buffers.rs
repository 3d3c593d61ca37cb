//! A graph reads from fixed addresses, so each call's inputs are copied into buffers that it keeps.

use ashloom_core::engine::{Activations, CachedInput, InputCache, StepInputs};
use burn::Tensor;
use burn::tensor::Device;
use burn::tensor::kind::Basic;

/// One forward or backward pass of a chunk, on one micro-batch.
pub(crate) struct GraphCall<'a> {
    pub chunk: usize,
    pub step_inputs: StepInputs<'a>,
    /// The chunk's input, which a backward pass needs too.
    pub input: Activations,
    /// For a backward pass, the gradient of the chunk's output.
    pub grad_output: Option<Vec<Tensor<3>>>,
}

/// All that a graph reads, besides the weights.
pub(super) struct Buffers {
    pub input: Activations,
    pub grad_output: Option<Vec<Tensor<3>>>,
    /// The tensors made from the micro-batch: ids, targets, positions and dropout keys.
    pub input_cache: InputCache,
}

impl Buffers {
    /// Buffers that hold the tensors of `call`.
    pub(super) fn like(call: &GraphCall) -> Self {
        let copies = |tensors: &[Tensor<3>]| tensors.iter().map(copy_of).collect();
        let input = Activations {
            tensors: copies(&call.input.tensors),
            carried: call.input.carried.clone(),
        };
        Self {
            input,
            grad_output: call.grad_output.as_deref().map(copies),
            input_cache: InputCache::default(),
        }
    }

    pub(super) fn refill(&self, call: GraphCall, device: &Device) {
        for (buffer, new) in self.input.tensors.iter().zip(call.input.tensors) {
            overwrite(buffer, new);
        }
        if let (Some(buffers), Some(grad_output)) = (&self.grad_output, call.grad_output) {
            for (buffer, new) in buffers.iter().zip(grad_output) {
                overwrite(buffer, new);
            }
        }
        for pair in self.input_cache.rebuild(call.step_inputs, device) {
            match pair {
                (CachedInput::Floats(buffer), CachedInput::Floats(new)) => overwrite(&buffer, new),
                (CachedInput::Ints(buffer), CachedInput::Ints(new)) => overwrite(&buffer, new),
                _ => unreachable!("a recipe keeps its type"),
            }
        }
    }
}

/// A tensor with a buffer of its own.
pub(super) fn copy_of<const D: usize>(tensor: &Tensor<D>) -> Tensor<D> {
    let copy = Tensor::empty(tensor.dims(), (&tensor.device(), tensor.dtype()));
    overwrite(&copy, tensor.clone());
    copy
}

/// Writes into the very buffer of `target`, whoever else holds it.
#[cfg(feature = "gpu")]
pub(super) fn overwrite<const D: usize, K: Basic>(target: &Tensor<D, K>, source: Tensor<D, K>) {
    use burn::backend::cubecl::dtype_to_storage_type;
    use burn::backend::{BackendTensor, DispatchTensorKind};

    let primitive = |tensor: Tensor<D, K>| match tensor.into_dispatch().kind {
        DispatchTensorKind::Cube(BackendTensor::Float(tensor) | BackendTensor::Int(tensor)) => {
            tensor
        }
        _ => unreachable!("graphs hold untracked tensors on a GPU"),
    };
    let target = primitive(target.clone());
    let source = primitive(source);
    let client = target.client.clone();
    let dtype = dtype_to_storage_type(target.dtype);
    burn::cubecl::std::tensor::copy_into(&client, source.binding(), target.binding(), dtype);
}

#[cfg(not(feature = "gpu"))]
pub(super) fn overwrite<const D: usize, K: Basic>(_: &Tensor<D, K>, _: Tensor<D, K>) {
    unreachable!("graphs are refused on the CPU")
}
