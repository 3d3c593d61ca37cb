//! The thread that writes one rank's part of a checkpoint.
//!
//! The ranks' threads agree that all have written their files, and then that rank 0 has committed the
//! manifest. So a checkpoint is committed only if every file is durable, and all ranks get one result.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ashloom_store::{Manifest, Region, write_shard};

use super::save::{Save, SaveReport};
use super::snapshot::Snapshot;
use crate::comm::Group;
use crate::error::{Error, Result};
use crate::hooks::{Hooks, phase};
use crate::lock::lock;

pub(super) struct Writer {
    thread: JoinHandle<Result<SaveReport>>,
    _permit: WithdrawOnDrop,
}

impl Writer {
    pub(super) fn start(
        save: Save,
        manifest: Manifest,
        snapshot: Arc<Snapshot>,
        group: Group,
        hooks: Hooks,
    ) -> Result<Self> {
        let permit = Arc::<Permit>::default();
        let task = Task {
            group,
            hooks,
            permit: permit.clone(),
        };
        let snapshot = ReleaseOnDrop(snapshot);
        let thread = thread::Builder::new().name("checkpoint".into());
        match thread.spawn(move || task.run(save, manifest, snapshot)) {
            Ok(thread) => Ok(Self {
                thread,
                _permit: WithdrawOnDrop(permit),
            }),
            Err(error) => Err(Error::Save(format!("cannot start a thread: {error}"))),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    pub(super) fn wait(self) -> Result<SaveReport> {
        self.thread
            .join()
            .unwrap_or_else(|_| Err(Error::Save("its thread panicked".into())))
    }
}

struct Task {
    /// The threads of all ranks.
    group: Group,
    hooks: Hooks,
    permit: Arc<Permit>,
}

impl Task {
    fn run(
        &self,
        save: Save,
        mut manifest: Manifest,
        snapshot: ReleaseOnDrop,
    ) -> Result<SaveReport> {
        let started = Instant::now();
        let rank = self.group.rank();
        let failed_on = |rank, message| Error::Save(format!("on rank {rank}, {message}"));

        let read = |name: &str, region: &Region, out: &mut [f32]| {
            self.group.transport().note_progress();
            self.permit.check()?;
            snapshot.0.read(name, region, out)
        };
        let write = || write_shard(&save.folder, &manifest, rank, save.budget, read);
        let written = phase!(self.hooks, "save_write", self.permit.with(write));
        drop(snapshot);

        let written = self
            .group
            .all_or_none("the writing of a save", written, failed_on)?;
        let peak_memory = written.peak_memory;
        manifest.files = self
            .group
            .exchange("the files of a save", written.files)?
            .concat();
        let bytes = manifest.files.iter().map(|file| file.bytes).sum();

        let mut committed = Ok(());
        if rank == 0 {
            committed = phase!(
                self.hooks,
                "save_commit",
                self.permit.with(|| commit(save, manifest))
            );
        }
        self.group
            .all_or_none("the commit of a save", committed, failed_on)?;
        Ok(SaveReport {
            bytes,
            duration: started.elapsed(),
            pause: Duration::ZERO,
            peak_memory,
        })
    }
}

fn commit(save: Save, mut manifest: Manifest) -> Result<()> {
    for (name, bytes) in &save.files {
        manifest.attach(&save.folder, name, bytes)?;
    }
    Ok((save.commit)(manifest)?)
}

/// Lets the thread use the storage, until its owner withdraws that.
#[derive(Default)]
struct Permit {
    is_withdrawn: AtomicBool,
    in_use: Mutex<()>,
}

impl Permit {
    fn check(&self) -> Result<()> {
        if self.is_withdrawn.load(SeqCst) {
            return Err(Error::Save("it was abandoned".into()));
        }
        Ok(())
    }

    fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _in_use = lock(&self.in_use);
        self.check()?;
        work()
    }
}

/// Waits for this rank's I/O to stop, so that none outlives the run's lock. It never waits for
/// another rank.
struct WithdrawOnDrop(Arc<Permit>);

impl Drop for WithdrawOnDrop {
    fn drop(&mut self) {
        self.0.is_withdrawn.store(true, SeqCst);
        drop(lock(&self.0.in_use));
    }
}

/// Wakes an update that waits for the snapshot, however writing ends.
struct ReleaseOnDrop(Arc<Snapshot>);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        self.0.release();
    }
}
