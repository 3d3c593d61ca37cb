//! One NCCL communicator, shared between the rank that calls it and the watchdog that may abort it.
#![expect(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};

use super::library::Library;
use crate::comm::communicator::Communicator;
use crate::error::{Error, Result};
use crate::lock::lock;

/// How long an abort waits for a call on another thread to return. After that the call is taken to be stuck.
const CALL_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Comm {
    pub library: &'static Library,
    raw: ncclComm_t,
    is_aborted: AtomicBool,
    /// Held during each call.
    in_call: Mutex<()>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `in_call` ensures. Asking for its error and
// aborting it are the two calls that are meant to come from another thread meanwhile.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    /// All ranks of `group` must call this, with their device's context current.
    ///
    /// The exchange of the id has a deadline and names a missing rank, which NCCL's own set-up would wait for for ever.
    pub(super) fn connect(library: &'static Library, group: &dyn Communicator) -> Result<Self> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        let mut own_bytes = Vec::new();
        if group.rank() == 0 {
            // SAFETY: NCCL writes one id.
            library.check(unsafe { (library.get_unique_id)(&mut id) })?;
            own_bytes = id.internal.map(|byte| byte.to_le_bytes()[0]).into();
        }
        let first_ranks_bytes = group.exchange("starting NCCL", own_bytes)?.swap_remove(0);
        for (byte, received) in id.internal.iter_mut().zip(first_ranks_bytes) {
            *byte = c_char::from_le_bytes([received]);
        }

        let mut raw = std::ptr::null_mut();
        // SAFETY: the rank is below the size, and all ranks have the same id.
        let status = unsafe {
            (library.comm_init_rank)(&mut raw, group.size() as c_int, id, group.rank() as c_int)
        };
        library.check(status)?;
        Ok(Self {
            library,
            raw,
            is_aborted: AtomicBool::new(false),
            in_call: Mutex::new(()),
        })
    }

    /// Runs `calls` on the communicator as one NCCL group, which becomes one kernel.
    pub(super) fn in_group(&self, calls: impl FnOnce(ncclComm_t) -> Result<()>) -> Result<()> {
        let _in_call = lock(&self.in_call);
        if self.is_aborted.load(Ordering::SeqCst) {
            return Err(Error::Communication("NCCL has been aborted".into()));
        }
        // SAFETY: these take no arguments, and the group is ended whatever happens within it.
        unsafe {
            self.library.check((self.library.group_start)())?;
            let queued = calls(self.raw);
            queued.and(self.library.check((self.library.group_end)()))
        }
    }

    /// Fails if NCCL has noticed a fault in the background, such as a broken connection. Only the watchdog calls this.
    pub(super) fn check_health(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: the watchdog does not call this after it has begun to abort.
        let call_status = unsafe { (self.library.comm_get_async_error)(self.raw, &mut status) };
        self.library.check(call_status)?;
        self.library.check(status)
    }

    /// Ends its kernels and frees it. Unlike destroying it, this waits for no other rank; but it may still hang.
    pub(super) fn abort(&self) {
        if self.is_aborted.swap(true, Ordering::SeqCst) {
            return;
        }
        let started = Instant::now();
        while self.in_call.try_lock().is_err() && started.elapsed() < CALL_GRACE {
            thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: no call starts from now on. One that is still running is stuck, and aborting is the way to end it.
        let _ = unsafe { (self.library.comm_abort)(self.raw) };
    }
}
