//! NCCL's functions, loaded by name. cudarc's loader never tries `libnccl.so.2`, the only name in a runtime install.
#![expect(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use crate::error::{Error, Result};

const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];

/// `ncclResult_t`, as a plain number because a newer library may have more of them.
pub(super) type Status = c_int;

type Reduction = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    usize,
    ncclDataType_t,
    ncclRedOp_t,
    ncclComm_t,
    CUstream,
) -> Status;
type Transfer =
    unsafe extern "C" fn(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> Status;

/// The signatures are those of `nccl.h`, which have not changed since NCCL 2.7.
pub(super) struct Library {
    pub get_unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    pub comm_init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    pub comm_abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    pub comm_get_async_error: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
    pub group_start: unsafe extern "C" fn() -> Status,
    pub group_end: unsafe extern "C" fn() -> Status,
    pub all_reduce: Reduction,
    pub reduce_scatter: Reduction,
    pub all_gather: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        ncclDataType_t,
        ncclComm_t,
        CUstream,
    ) -> Status,
    pub send: Transfer,
    pub receive: Transfer,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    _loaded: libloading::Library,
}

impl Library {
    pub(super) fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
        let loaded = LIBRARY.get_or_init(|| {
            Self::load(NAMES[0]).or_else(|first| Self::load(NAMES[1]).map_err(|_| first))
        });
        loaded.as_ref().map_err(|cause| {
            Error::Device(format!(
                "NCCL ({}) cannot be loaded ({cause}); install it, for example as the Python package nvidia-nccl-cu13, \
                 and add its `lib` folder to LD_LIBRARY_PATH; or set run.disabled_fast_paths to [\"nccl\"], which is \
                 much slower",
                NAMES[0]
            ))
        })
    }

    fn load(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: a library of this name is NCCL, each field has the signature of the function that it is given, and
        // the library stays loaded for as long as the fields exist.
        unsafe {
            let loaded = libloading::Library::new(name)?;
            Ok(Self {
                get_unique_id: *loaded.get("ncclGetUniqueId")?,
                comm_init_rank: *loaded.get("ncclCommInitRank")?,
                comm_abort: *loaded.get("ncclCommAbort")?,
                comm_get_async_error: *loaded.get("ncclCommGetAsyncError")?,
                group_start: *loaded.get("ncclGroupStart")?,
                group_end: *loaded.get("ncclGroupEnd")?,
                all_reduce: *loaded.get("ncclAllReduce")?,
                reduce_scatter: *loaded.get("ncclReduceScatter")?,
                all_gather: *loaded.get("ncclAllGather")?,
                send: *loaded.get("ncclSend")?,
                receive: *loaded.get("ncclRecv")?,
                error_string: *loaded.get("ncclGetErrorString")?,
                _loaded: loaded,
            })
        }
    }

    pub(super) fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::Communication(format!(
            "NCCL failed ({cause}); run with NCCL_DEBUG=WARN to see why"
        )))
    }
}
