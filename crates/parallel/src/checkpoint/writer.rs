//! The thread that writes one rank's part of a checkpoint, and agrees on the result with the other ranks' threads.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ashloom_store::{Manifest, write_shard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::snapshot::Snapshot;
use super::{Save, SaveReport};
use crate::comm::Group;
use crate::{Error, Result};

pub(super) struct Writer {
    thread: Option<JoinHandle<Result<SaveReport>>>,
    permit: Arc<Permit>,
}

/// Lets the thread use the storage until its owner withdraws that.
#[derive(Default)]
struct Permit {
    is_withdrawn: AtomicBool,
    in_use: Mutex<()>,
}

impl Permit {
    fn check(&self) -> Result<()> {
        if self.is_withdrawn.load(SeqCst) {
            Err(Error::Save("it was abandoned".into()))
        } else {
            Ok(())
        }
    }

    fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        self.check().and_then(|()| work())
    }
}

/// Wakes an update that waits for the snapshot, however writing ends.
struct Releasing(Arc<Snapshot>);

impl Drop for Releasing {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl Writer {
    pub(super) fn start(
        save: Save,
        manifest: Manifest,
        snapshot: Arc<Snapshot>,
        group: Group,
    ) -> Result<Self> {
        let permit = Arc::<Permit>::default();
        let granted = permit.clone();
        let thread = thread::Builder::new()
            .name("checkpoint".into())
            .spawn(move || write(save, manifest, Releasing(snapshot), &group, &granted));
        Ok(Self {
            thread: Some(
                thread.map_err(|error| Error::Save(format!("cannot start a thread: {error}")))?,
            ),
            permit,
        })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub(super) fn wait(mut self) -> Result<SaveReport> {
        self.thread
            .take()
            .and_then(|thread| thread.join().ok())
            .unwrap_or_else(|| Err(Error::Save("its thread panicked".into())))
    }
}

impl Drop for Writer {
    /// Waits for this rank's I/O to stop, so that none outlives the run's lock, but never for another rank.
    fn drop(&mut self) {
        self.permit.is_withdrawn.store(true, SeqCst);
        drop(self.permit.in_use.lock());
    }
}

fn write(
    save: Save,
    mut manifest: Manifest,
    snapshot: Releasing,
    group: &Group,
    permit: &Permit,
) -> Result<SaveReport> {
    let (
        started,
        Save {
            folder,
            budget,
            files,
            commit,
            ..
        },
    ) = (Instant::now(), save);
    let written = permit.with(|| {
        write_shard(
            &folder,
            &manifest,
            group.rank(),
            budget,
            |name, region, out| {
                group.transport().note_progress();
                permit
                    .check()
                    .and_then(|()| snapshot.0.read(name, region, out))
            },
        )
    });
    drop(snapshot);
    let peak_memory = written.as_ref().map_or(0, |written| written.peak_memory);
    manifest.files = agree(
        group,
        "the files of a save",
        written.map(|written| written.files),
    )?
    .concat();
    let bytes = manifest.files.iter().map(|file| file.bytes).sum();

    let finish = || {
        files
            .iter()
            .try_for_each(|(name, bytes)| manifest.attach(&folder, name, bytes))?;
        Ok(commit(manifest)?)
    };
    agree(
        group,
        "the commit of a save",
        if group.rank() == 0 {
            permit.with(finish)
        } else {
            Ok(())
        },
    )?;
    Ok(SaveReport {
        bytes,
        duration: started.elapsed(),
        pause: Duration::ZERO,
        peak_memory,
    })
}

/// Every rank's value, or an error on all of them if any has one.
fn agree<T: Serialize + DeserializeOwned + Clone>(
    group: &Group,
    operation: &str,
    own: Result<T>,
) -> Result<Vec<T>> {
    let all = group.exchange(
        operation,
        own.as_ref().map(T::clone).map_err(Error::to_string),
    );
    own?;
    all?.into_iter()
        .enumerate()
        .map(|(rank, result)| {
            result.map_err(|error| Error::Save(format!("on rank {rank}, {error}")))
        })
        .collect()
}
