//! Burn's graph capture, made safe and kept from falling back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use burn::Tensor;
use burn::tensor::{Device, kind::Basic};

use super::work::{ChunkWork, Results};
use crate::{Error, Result};

pub(super) struct Graph {
    graph: burn::tensor::Graph<Results, Box<dyn FnMut() -> Results + Send>>,
    /// Each thread has a stream of its own, and a replay is ordered only against work on that of its capture.
    thread: ThreadId,
}

impl Graph {
    pub(super) fn capture(device: &Device, work: ChunkWork) -> Result<Self> {
        let failure = Arc::new(Mutex::new(None));
        let noted = failure.clone();
        let closure: Box<dyn FnMut() -> Results + Send> = Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(|| work.run()))
                .unwrap_or_else(|panic| Err(uncapturable(&Error::of_panic(&*panic).to_string())));
            result.unwrap_or_else(|error| {
                noted
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .get_or_insert(error);
                Results::default()
            })
        });
        let graph = burn::tensor::capture(device, closure);
        let failure = failure
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        match failure {
            Some(error) => Err(error),
            None if !graph.is_hardware() => Err(uncapturable("the device refused")),
            None => Ok(Self {
                graph,
                thread: thread::current().id(),
            }),
        }
    }

    /// The results are the graph's own buffers, which the next replay overwrites.
    pub(super) fn replay(&mut self) -> Result<Results> {
        if thread::current().id() != self.thread {
            return Err(Error::Misuse(
                "an engine with graphs must stay on the thread that first trained it".into(),
            ));
        }
        // SAFETY: the closure owns every tensor that it reads, and the graph those that it writes. None of them leaves
        // this module but as a copy, and this is the thread, and so the stream, of the capture and of every refill.
        #[expect(unsafe_code)]
        Ok(unsafe { self.graph.replay() }.clone())
    }
}

fn uncapturable(cause: &str) -> Error {
    Error::Layout(format!(
        "graphs cannot capture this model ({cause}). Its code must not read tensors, nor on wgpu make them from data, \
         as `from_data` and `arange` do; use the context's tensors, or leave out --graphs"
    ))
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
    use burn::backend::{BackendTensor, DispatchTensorKind, cubecl::dtype_to_storage_type};

    let [target, source] =
        [target.clone(), source].map(|tensor| match tensor.into_dispatch().kind {
            DispatchTensorKind::Cube(BackendTensor::Float(tensor) | BackendTensor::Int(tensor)) => {
                tensor
            }
            _ => unreachable!("graphs hold untracked tensors on a GPU"),
        });
    let (client, dtype) = (target.client.clone(), dtype_to_storage_type(target.dtype));
    burn::cubecl::std::tensor::copy_into(&client, source.binding(), target.binding(), dtype);
}

#[cfg(not(feature = "gpu"))]
pub(super) fn overwrite<const D: usize, K: Basic>(_: &Tensor<D, K>, _: Tensor<D, K>) {
    unreachable!("graphs are refused on the CPU")
}
