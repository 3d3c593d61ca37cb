//! MPI's handles to operations that are under way.
#![expect(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;

use mpi::ffi;

/// Whoever holds these must keep the operations' buffers in place until they are complete.
#[derive(Default)]
pub(super) struct Requests(Vec<ffi::MPI_Request>);

// SAFETY: requests are handles that any thread may use, one thread at a time.
unsafe impl Send for Requests {}

impl Requests {
    /// Adds the request that `start` writes.
    ///
    /// # Safety
    /// `start` must hand its argument to a function of MPI that starts an operation.
    pub(super) unsafe fn add(&mut self, start: impl FnOnce(*mut ffi::MPI_Request) -> c_int) {
        let mut request = MaybeUninit::uninit();
        start(request.as_mut_ptr());
        // SAFETY: MPI's default error handler aborts, so a call that returns has written the request.
        self.0.push(unsafe { request.assume_init() });
    }

    /// Lets MPI make progress, and tells whether all operations have ended.
    pub(super) fn are_complete(&mut self) -> bool {
        let mut flag = 0;
        // SAFETY: the requests are active or null, and the count is their number.
        unsafe {
            ffi::MPI_Testall(
                self.0.len() as c_int,
                self.0.as_mut_ptr(),
                &mut flag,
                ffi::RSMPI_STATUSES_IGNORE,
            )
        };
        flag != 0
    }
}
