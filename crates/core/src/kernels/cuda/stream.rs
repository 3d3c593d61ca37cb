//! Reaches the CUDA stream that CubeCL launches this thread's kernels on, and the addresses of its buffers.
//!
//! CubeCL hands every launch to a thread that serves the device. A closure sent through the same queue runs after the
//! launches before it and ahead of those after it, so a library that it calls needs no waiting on either side.

use burn::cubecl::__private::Runtime;
use burn::cubecl::server::{BufferBinding, ServerError};
use burn::tensor::StreamId;
use cubecl_common::device_handle::DeviceHandle;
use cubecl_cuda::CudaRuntime;
use cubecl_server::server::ServerStorage;
use cubecl_server::stream::{ExecuteScope, WriteScoped};
use cudarc::driver::sys::CUstream;

use crate::kernels::gpu::{Buffer, Gpu};
use crate::{Error, Result};

type Server = <CudaRuntime as Runtime>::Server;

/// Buffers whose memory is neither moved nor reused while this lives. CubeCL may do both to any other.
pub struct Pinned {
    /// The device address of each buffer.
    pub addresses: Vec<u64>,
    _resources: Box<dyn Send>,
}

/// This also makes the device's context current on the calling thread.
fn pin(
    server: &mut Server,
    stream: StreamId,
    buffers: &[BufferBinding],
) -> Result<Pinned, ServerError> {
    let resources: Vec<_> = buffers
        .iter()
        .map(|buffer| server.get_resource(buffer.clone(), stream))
        .collect::<Result<_, _>>()?;
    let addresses = resources
        .iter()
        .map(|resource| resource.resource().ptr)
        .collect();
    Ok(Pinned {
        addresses,
        _resources: Box::new(resources),
    })
}

/// The stream, made to wait for any other that made one of the buffers.
fn raw_stream(
    server: &mut Server,
    stream: StreamId,
    buffers: &[BufferBinding],
) -> Result<CUstream, ServerError> {
    let mut streams = server.write_streams().resolve(stream, buffers.iter())?;
    let current = streams.current();
    // A graph that is being captured must keep these buffers in place, as it does those of a launch.
    for buffer in buffers {
        current
            .capturing
            .touch(buffer.stream, buffer.memory.descriptor().location());
    }
    Ok(current.sys)
}

impl Gpu {
    fn server(&self) -> DeviceHandle<Server> {
        DeviceHandle::new(self.client.service_id().device)
    }

    /// Queues `call` like a kernel launch. It is given the stream, and the addresses of `inputs` and then of `outputs`.
    ///
    /// If `call` fails, reading any of the outputs, or anything computed from them, gives its error.
    pub fn enqueue(
        &self,
        inputs: &[&Buffer],
        outputs: &[&Buffer],
        call: impl FnOnce(CUstream, &[u64]) -> Result<(), String> + Send + 'static,
    ) {
        let stream = StreamId::current();
        let buffers: Vec<_> = inputs
            .iter()
            .chain(outputs)
            .map(|buffer| buffer.binding())
            .collect();
        let written = buffers[inputs.len()..].to_vec();
        self.server().submit(move |server| {
            // The scope marks the outputs as failed until it ends, and a failed buffer cannot be pinned.
            let pinned = pin(server, stream, &buffers);
            let _recorded_in_outputs =
                ExecuteScope::over(server, stream, written).execute(|server| {
                    let pinned = pinned?;
                    let raw_stream = raw_stream(server, stream, &buffers)?;
                    call(raw_stream, &pinned.addresses).map_err(|reason| ServerError::Generic {
                        reason,
                        backtrace: Default::default(),
                    })
                });
        });
    }

    /// Pins `buffers`, and runs `call` on the stream after all launches so far.
    ///
    /// This waits until those launches are on the stream, but not until the GPU has run them.
    pub fn pin_and_call<R: Send>(
        &self,
        buffers: &[&Buffer],
        call: impl FnOnce(CUstream) -> R + Send,
    ) -> Result<(Pinned, R)> {
        let stream = StreamId::current();
        let buffers: Vec<_> = buffers.iter().map(|buffer| buffer.binding()).collect();
        let result = self.server().submit_blocking(move |server| {
            let pinned = pin(server, stream, &buffers)?;
            Ok::<_, ServerError>((pinned, call(raw_stream(server, stream, &buffers)?)))
        });
        match result {
            Ok(Ok(done)) => Ok(done),
            Ok(Err(cause)) => Err(Error::Device(format!("the device failed: {cause}"))),
            Err(cause) => Err(Error::Device(format!(
                "the device's thread failed: {cause:?}"
            ))),
        }
    }
}
