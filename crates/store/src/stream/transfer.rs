//! One read or write in the background.

use std::io;
use std::thread::{self, JoinHandle};

/// A transfer on a thread of its own. Dropping it waits, so no I/O outlives its caller.
pub(super) struct Transfer<T> {
    /// `None` once the thread has been joined.
    thread: Option<JoinHandle<io::Result<T>>>,
}

impl<T: Send + 'static> Transfer<T> {
    pub(super) fn start(
        transfer: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<Self> {
        let thread = thread::Builder::new()
            .name("checkpoint-io".into())
            .spawn(transfer)?;
        Ok(Self {
            thread: Some(thread),
        })
    }

    pub(super) fn wait(mut self) -> io::Result<T> {
        match self.thread.take().map(JoinHandle::join) {
            Some(Ok(result)) => result,
            _ => Err(io::Error::other("the storage panicked")),
        }
    }
}

impl<T> Drop for Transfer<T> {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
