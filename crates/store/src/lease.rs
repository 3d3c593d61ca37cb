//! Keeps a live run's retention away from a checkpoint that is being read.
//!
//! A reader holds a shared lock on the manifest. Retention removes a checkpoint only while it holds
//! the exclusive lock, and otherwise leaves that checkpoint for a later save to remove. The system
//! releases a lock when its process ends, so a reader that is killed keeps nothing.
//!
//! Object stores and some cluster file systems have no locks. There a lease protects nothing, and
//! a reader whose checkpoint has gone must start again.

use std::fs::{File, TryLockError};
use std::sync::{Mutex, PoisonError};

use crate::{Location, MANIFEST};

/// A lock on a checkpoint, which lasts until it is released or dropped.
#[derive(Debug, Default)]
pub struct Lease(Mutex<Option<File>>);

impl Lease {
    /// Takes a reader's lease on the checkpoint in `folder`.
    ///
    /// Retention may have removed the checkpoint just before, so open it only after this call.
    pub fn for_reading(folder: &Location) -> Self {
        if folder.is_on_disk()
            && let manifest = folder.path().join(MANIFEST)
            && manifest.is_file()
            && let Ok(file) = File::open(manifest)
            && file.lock_shared().is_ok()
        {
            return Self(Mutex::new(Some(file)));
        }
        Self::default()
    }

    /// Takes the exclusive lease that removal needs, or returns `None` if a reader is at work.
    pub(crate) fn for_removing(folder: &Location) -> Option<Self> {
        if !folder.is_on_disk() {
            return Some(Self::default());
        }
        // NFS grants an exclusive lock only on a file that is open for writing.
        let manifest = folder.path().join(MANIFEST);
        let Ok(file) = File::options().write(true).open(manifest) else {
            return Some(Self::default());
        };
        match file.try_lock() {
            Ok(()) => Some(Self(Mutex::new(Some(file)))),
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Error(_)) => Some(Self::default()),
        }
    }

    /// Ends the lease early.
    pub fn release(&self) {
        let file = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        // Closing is not enough while a child that is being started has a copy of the descriptor.
        if let Some(file) = file {
            let _ = file.unlock();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
    }
}
