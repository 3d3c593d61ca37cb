//! Sequential reading and writing over a [`Storage`](crate::storage::Storage), overlapped with the caller's work and
//! within a fixed number of buffers.

mod buffer;
mod read_ahead;
mod write_behind;

use std::io;
use std::thread::{self, JoinHandle};

pub use buffer::Buffer;
pub(crate) use read_ahead::{Buffers, HEADER_FETCH, ReadAhead};
pub(crate) use write_behind::WriteBehind;

/// A transfer on a thread of its own. Dropping it waits, so no I/O outlives its caller.
struct Transfer<T>(Option<JoinHandle<io::Result<T>>>);

impl<T: Send + 'static> Transfer<T> {
    fn start(transfer: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<Self> {
        thread::Builder::new()
            .name("checkpoint-io".into())
            .spawn(transfer)
            .map(|thread| Self(Some(thread)))
    }

    fn wait(mut self) -> io::Result<T> {
        self.0
            .take()
            .and_then(|thread| thread.join().ok())
            .unwrap_or_else(|| Err(io::Error::other("the storage panicked")))
    }
}

impl<T> Drop for Transfer<T> {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}
