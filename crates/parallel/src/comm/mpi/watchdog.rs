//! A time limit for the few calls into MPI that block.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

/// Ends the process unless it is dropped in time.
pub(super) struct Watchdog {
    _alive: Sender<()>,
}

impl Watchdog {
    pub(super) fn new(limit: Duration, message: &'static str, status: i32) -> Self {
        let (alive, dropped) = channel();
        thread::spawn(move || {
            if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                eprintln!("{message}");
                // SAFETY: `_exit` takes no pointer, and runs none of the handlers that could be what
                // is stuck.
                #[expect(unsafe_code)]
                unsafe {
                    libc::_exit(status)
                }
            }
        });
        Self { _alive: alive }
    }
}
