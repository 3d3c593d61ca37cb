//! NCCL calls on a stream of their own, ordered against the rank's kernels by events.
//!
//! A call waits for an event recorded after the kernels that made its input. The kernels that use its result wait for an
//! event recorded after the call. Kernels launched in between overlap with it, and the host waits for neither.
#![expect(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ashloom_core::kernels::cuda::Pinned;
use ashloom_core::kernels::gpu::{Buffer, Gpu, profile};
use burn::tensor::DType;
use cudarc::driver::result::{event, stream};
use cudarc::driver::sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t};

use super::comm::Comm;
use super::library::Library;
use super::watchdog::{Watchdog, Watched};
use crate::comm::communicator::Communicator;
use crate::error::{Error, Result};
use crate::lock::lock;

fn driver_failed(cause: DriverError) -> Error {
    Error::Communication(format!("CUDA failed around a call to NCCL: {cause}"))
}

/// What a call does with its buffers.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    AllReduce,
    ReduceScatter,
    AllGather,
    SendTo(usize),
    ReceiveFrom(usize),
}

/// One call. An all-reduce, a send and a receive have the same buffer as input and as output.
pub(super) struct Call {
    pub operation: Operation,
    pub input: Buffer,
    pub output: Buffer,
}

impl Call {
    pub(super) fn in_place(operation: Operation, buffer: Buffer) -> Self {
        Self {
            operation,
            input: buffer.clone(),
            output: buffer,
        }
    }

    /// NCCL's name for the buffers' type, after checking that their sizes suit a group of `ranks`.
    fn checked_type(&self, ranks: usize) -> Result<ncclDataType_t> {
        let fits = match self.operation {
            Operation::ReduceScatter => self.input.count() == ranks * self.output.count(),
            Operation::AllGather => self.output.count() == ranks * self.input.count(),
            _ => self.input.count() == self.output.count(),
        };
        match (self.input.dtype(), self.output.dtype()) {
            (DType::F32, DType::F32) if fits => Ok(ncclDataType_t::ncclFloat32),
            (DType::BF16, DType::BF16) if fits => Ok(ncclDataType_t::ncclBfloat16),
            _ => Err(Error::Communication(
                "NCCL was given buffers of the wrong sizes or types".into(),
            )),
        }
    }
}

/// A group's communicator and its stream.
pub(super) struct Channel {
    gpu: Gpu,
    comm: Arc<Comm>,
    ranks: usize,
    stream: Arc<CudaStream>,
    watchdog: Arc<Watchdog>,
}

impl Channel {
    /// All ranks of `group` must call this. `context` is the device's primary one, which CubeCL uses too.
    pub(super) fn connect(
        group: &dyn Communicator,
        gpu: &Gpu,
        context: &Arc<CudaContext>,
        watchdog: Arc<Watchdog>,
    ) -> Result<Self> {
        let stream = context.new_stream().map_err(driver_failed)?;
        context.bind_to_thread().map_err(driver_failed)?;
        let comm = Arc::new(Comm::connect(Library::get()?, group)?);
        watchdog.adopt(comm.clone());
        Ok(Self {
            gpu: gpu.clone(),
            comm,
            ranks: group.size(),
            stream,
            watchdog,
        })
    }

    /// Queues `calls` as one NCCL kernel, after all kernels that this thread has launched.
    pub(super) fn launch(&self, name: &'static str, calls: Vec<Call>) -> Result<Launched> {
        self.watchdog.check()?;
        let context = self.stream.context();
        let inputs_ready = context.new_event(None).map_err(driver_failed)?;
        let done = Arc::new(context.new_event(None).map_err(driver_failed)?);
        let buffers: Vec<_> = calls
            .iter()
            .flat_map(|call| [&call.input, &call.output])
            .collect();
        // SAFETY: the event and the stream are alive, and belong to one context.
        let record =
            |compute_stream| unsafe { event::record(inputs_ready.cu_event(), compute_stream) };
        let (pinned, recorded) = self.gpu.pin_and_call(&buffers, record)?;
        recorded
            .and_then(|()| self.stream.wait(&inputs_ready))
            .map_err(driver_failed)?;

        let watched = self.watchdog.watch(name);
        let queued = profile::vendor_call("NCCL", || {
            self.comm.in_group(|comm| {
                let addresses = pinned.addresses.as_chunks().0;
                for (call, &addresses) in calls.iter().zip(addresses) {
                    self.queue(comm, call, addresses)?;
                }
                Ok(())
            })
        });
        done.record(&self.stream).map_err(driver_failed)?;
        watched.done.get_or_init(|| done.clone());
        let outputs = calls.into_iter().map(|call| call.output).collect();
        let launched = Launched {
            gpu: self.gpu.clone(),
            done,
            watched,
            pinned: Some(pinned),
            outputs,
        };
        // After an abort, the watchdog's reason says more than NCCL's.
        self.watchdog.check()?;
        queued?;
        Ok(launched)
    }

    fn queue(&self, comm: ncclComm_t, call: &Call, addresses: [u64; 2]) -> Result<()> {
        let library = self.comm.library;
        let dtype = call.checked_type(self.ranks)?;
        let [input, output] = addresses.map(|address| address as *mut c_void);
        let input_len = call.input.count();
        let output_len = call.output.count();
        let stream = self.stream.cu_stream();
        let sum = ncclRedOp_t::ncclSum;
        // SAFETY: the sizes were just checked, and `Launched` keeps the buffers pinned until nothing can reuse them
        // before the call has finished.
        library.check(unsafe {
            match call.operation {
                Operation::AllReduce => {
                    (library.all_reduce)(input, output, input_len, dtype, sum, comm, stream)
                }
                Operation::ReduceScatter => {
                    (library.reduce_scatter)(input, output, output_len, dtype, sum, comm, stream)
                }
                Operation::AllGather => {
                    (library.all_gather)(input, output, input_len, dtype, comm, stream)
                }
                Operation::SendTo(peer) => {
                    (library.send)(input, input_len, dtype, peer as c_int, comm, stream)
                }
                Operation::ReceiveFrom(peer) => {
                    (library.receive)(output, output_len, dtype, peer as c_int, comm, stream)
                }
            }
        })
    }
}

/// Calls that are on their stream. Dropping this makes the rank's later kernels wait for them.
pub(super) struct Launched {
    gpu: Gpu,
    done: Arc<CudaEvent>,
    watched: Arc<Watched>,
    pinned: Option<Pinned>,
    outputs: Vec<Buffer>,
}

impl Launched {
    /// Each call's output, which kernels launched from now on may use.
    pub(super) fn into_outputs(self) -> Vec<Buffer> {
        self.outputs.clone()
    }

    /// Lets the rank's kernels go on without waiting, as they may after a send. The watchdog frees the buffers.
    pub(super) fn detach(mut self) {
        *lock(&self.watched.buffers) = self.pinned.take();
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        let Some(pinned) = self.pinned.take() else {
            return;
        };
        let done = self.done.clone();
        self.gpu.enqueue(
            &[],
            &self.outputs.iter().collect::<Vec<_>>(),
            move |compute_stream, _| {
                // SAFETY: the event and the stream are alive, and belong to one context.
                let waited = unsafe {
                    stream::wait_event(compute_stream, done.cu_event(), CU_EVENT_WAIT_DEFAULT)
                };
                // Whatever reuses these buffers is now behind the calls. So they are free at once, however far the host is
                // ahead of the device.
                drop(pinned);
                waited.map_err(|cause| driver_failed(cause).to_string())
            },
        );
    }
}
