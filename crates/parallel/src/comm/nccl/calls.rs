//! All calls into NCCL, and the addresses of Burn's CUDA tensors.
#![expect(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::Tensor;
use burn::backend::Cube;
use burn::cubecl::__private::Runtime;
use burn::cubecl::cuda::CudaRuntime;
use burn::tensor::{DType, Device};
use cudarc::driver::{CudaContext, CudaStream, sys as driver};
use cudarc::nccl::{result as nccl, sys};

use crate::comm::Communicator;
use crate::{Error, Result};

fn failed(error: impl std::fmt::Debug) -> Error {
    Error::Communication(format!("NCCL or CUDA failed with {error:?}; run with NCCL_DEBUG=WARN to see why"))
}

pub(super) fn is_installed() -> bool {
    // SAFETY: this only tries to load NVIDIA's library. Any other call would panic without it.
    unsafe { sys::is_culib_present() }
}

/// A tensor whose memory stays at one address for as long as this lives.
pub(super) struct Pinned {
    pub tensor: Tensor<1>,
    address: u64,
    _resource: Option<Box<dyn Send>>,
}

impl Pinned {
    pub(super) fn new(tensor: Tensor<1>) -> Result<Self> {
        if tensor.dims() == [0] {
            return Ok(Self { tensor, address: 0, _resource: None });
        }
        let cube = tensor.clone().try_into_primitive::<Cube>().map_err(failed)?;
        let cube = if cube.is_contiguous() { cube } else { cube.copy() };
        let resource =
            cube.client.get_resource::<<CudaRuntime as Runtime>::Server>(cube.handle.clone()).map_err(failed)?;
        Ok(Self {
            address: resource.resource().ptr,
            tensor: Tensor::from_primitive::<Cube>(cube),
            _resource: Some(Box::new(resource)),
        })
    }

    /// Room for NCCL to write to. A flat tensor is never pitched.
    pub(super) fn empty(len: usize, dtype: DType, device: &Device) -> Result<Self> {
        Self::new(Tensor::empty([len], (&if len == 0 { Device::flex() } else { device.clone() }, dtype)))
    }

    pub(super) fn len(&self) -> usize {
        self.tensor.dims()[0]
    }

    /// The address of `len` values from `start` on, which must be among its own.
    fn at(&self, start: usize, len: usize) -> *mut c_void {
        assert!(start + len <= self.len(), "NCCL was to go past the end of a tensor");
        (self.address as usize + start * self.tensor.dtype().size()) as *mut c_void
    }

    fn kind(&self) -> sys::ncclDataType_t {
        match self.tensor.dtype() {
            DType::F32 => sys::ncclDataType_t::ncclFloat32,
            DType::BF16 => sys::ncclDataType_t::ncclBfloat16,
            other => unreachable!("ranks do not exchange {other:?}"),
        }
    }
}

/// One operation, on `len` values from the given starts.
pub(super) enum Call<'a> {
    AllReduce {
        from: &'a Pinned,
        to: &'a Pinned,
    },
    /// Only `root` has `to` written.
    Reduce {
        from: (&'a Pinned, usize),
        to: &'a Pinned,
        len: usize,
        root: usize,
    },
    /// Only `root` has `from` read.
    Broadcast {
        from: &'a Pinned,
        to: (&'a Pinned, usize),
        len: usize,
        root: usize,
    },
    Send(&'a Pinned, usize),
    Receive(&'a Pinned, usize),
}

/// A NCCL communicator with a stream of its own.
pub(super) struct Channel {
    comm: sys::ncclComm_t,
    rank: usize,
    stream: Arc<CudaStream>,
    /// Tensors of calls that may still be running.
    in_use: Vec<Pinned>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `&mut self` ensures.
unsafe impl Send for Channel {}

impl Channel {
    /// All ranks of `group` must call this. Its exchange has a deadline, which NCCL's own set-up lacks.
    pub(super) fn connect(group: &dyn Communicator, ordinal: usize) -> Result<Self> {
        // Burn uses the device's primary context too.
        let stream = CudaContext::new(ordinal).and_then(|context| context.new_stream()).map_err(failed)?;
        let own = (group.rank() == 0).then(nccl::get_uniqueid).transpose().map_err(failed)?;
        let ids = group.exchange(
            "starting NCCL",
            own.map_or_else(Vec::new, |id| id.internal.map(|byte| byte.to_le_bytes()[0]).into()),
        )?;
        let id = <[u8; 128]>::try_from(&ids[0][..]).map_err(failed)?.map(|byte| c_char::from_le_bytes([byte]));
        let mut comm = MaybeUninit::uninit();
        stream.context().bind_to_thread().map_err(failed)?;
        // SAFETY: the rank is below the size, all ranks have one id, and success means that `comm` was written.
        let comm = unsafe {
            nccl::comm_init_rank(
                comm.as_mut_ptr(),
                group.size() as c_int,
                sys::ncclUniqueId { internal: id },
                group.rank() as c_int,
            )
            .map_err(failed)?;
            comm.assume_init()
        };
        Ok(Self { comm, rank: group.rank(), stream, in_use: Vec::new() })
    }

    /// Starts `calls` as one group. Burn's streams are private, so its work on the tensors must have ended.
    ///
    /// `calls` can only refer to `tensors`, which are kept until the stream is idle.
    pub(super) fn start(&mut self, tensors: Vec<Pinned>, calls: impl FnOnce(&[Pinned]) -> Vec<Call<'_>>) -> Result<()> {
        self.is_idle()?;
        let first = self.in_use.len();
        self.in_use.extend(tensors);
        let (comm, stream, sum) = (self.comm, self.stream.cu_stream().cast(), sys::ncclRedOp_t::ncclSum);
        let at_root =
            |tensor: &Pinned, len, root| if root == self.rank { tensor.at(0, len) } else { std::ptr::null_mut() };
        nccl::group_start().map_err(failed)?;
        let queued = calls(&self.in_use[first..]).into_iter().try_for_each(|call| {
            // SAFETY: `at` checks each range, `in_use` keeps the memory until the work is done or aborted, and NCCL
            // does not use the pointers that are null.
            let status = unsafe {
                match call {
                    Call::AllReduce { from, to } => nccl::all_reduce(
                        from.at(0, to.len()),
                        to.at(0, to.len()),
                        to.len(),
                        to.kind(),
                        sum,
                        comm,
                        stream,
                    ),
                    Call::Reduce { from: (from, start), to, len, root } => nccl::reduce(
                        from.at(start, len),
                        at_root(to, len, root),
                        len,
                        from.kind(),
                        sum,
                        root as c_int,
                        comm,
                        stream,
                    ),
                    Call::Broadcast { from, to: (to, start), len, root } => nccl::broadcast(
                        at_root(from, len, root),
                        to.at(start, len),
                        len,
                        to.kind(),
                        root as c_int,
                        comm,
                        stream,
                    ),
                    Call::Send(from, peer) => {
                        nccl::send(from.at(0, from.len()), from.len(), from.kind(), peer as c_int, comm, stream)
                    }
                    Call::Receive(to, peer) => {
                        nccl::recv(to.at(0, to.len()), to.len(), to.kind(), peer as c_int, comm, stream)
                    }
                }
            };
            status.map(drop)
        });
        queued.and(nccl::group_end()).map(drop).map_err(failed)
    }

    /// Waits for all that was started. `operation` names it in an error.
    pub(super) fn wait(&mut self, deadline: Duration, operation: &str) -> Result<()> {
        let started = Instant::now();
        while !self.is_idle()? {
            if started.elapsed() > deadline {
                return Err(Error::Communication(format!(
                    "NCCL has not finished `{operation}` in {deadline:.0?}, though all ranks began it; check the GPUs and the network"
                )));
            }
            std::thread::yield_now();
        }
        Ok(())
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.stream.context().bind_to_thread().map_err(failed)?;
        let mut state = sys::ncclResult_t::ncclSuccess;
        // SAFETY: the communicator and the stream live as long as `self`.
        let progress = unsafe {
            sys::ncclCommGetAsyncError(self.comm, &mut state).result().and(state.result()).map_err(failed)?;
            driver::cuStreamQuery(self.stream.cu_stream())
        };
        if progress == driver::CUresult::CUDA_ERROR_NOT_READY {
            return Ok(false);
        }
        progress.result().map_err(failed)?;
        self.in_use.clear();
        Ok(true)
    }
}

impl Drop for Channel {
    /// Unlike destroying, aborting waits for no other rank. A last send gets a moment to arrive first.
    fn drop(&mut self) {
        let _ = self.wait(Duration::from_secs(2), "the last send");
        // SAFETY: the communicator is not used again.
        let _ = unsafe { nccl::comm_abort(self.comm) };
    }
}
