//! A thread for each rank that aborts NCCL when a call does not finish.
//!
//! NCCL's kernels wait for other ranks for ever, and the rank that launched them is by then waiting for its device.
//! Aborting ends the kernels and so wakes the rank, which must then ask [`Watchdog::check`] before it trusts any result.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ashloom_core::kernels::cuda::Pinned;
use cudarc::driver::CudaEvent;

use super::comm::Comm;
use crate::comm::communicator::Communicator;
use crate::error::{Error, Result};
use crate::lock::lock;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the last calls may take when a rank ends, and how long aborting may take.
const GRACE: Duration = Duration::from_secs(5);

/// A call that may not have finished.
pub(super) struct Watched {
    operation: &'static str,
    since: Instant,
    /// Set once the call is on its stream. Until then the rank's thread is inside NCCL, where it can hang too.
    pub done: OnceLock<Arc<CudaEvent>>,
    /// Buffers that nothing else keeps until then.
    pub buffers: Mutex<Option<Pinned>>,
}

enum Failure {
    OfRank(usize),
    Other(String),
}

#[derive(Default)]
struct State {
    comms: Vec<Arc<Comm>>,
    calls: Vec<Arc<Watched>>,
    failure: Option<Failure>,
    /// When the rank let go of its transport.
    ended: Option<Instant>,
}

struct Shared {
    state: Mutex<State>,
    ending: Condvar,
    /// Knows whether another rank has failed.
    host: Arc<dyn Communicator>,
    deadline: Duration,
}

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub(super) fn start(host: Arc<dyn Communicator>, deadline: Duration) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: Mutex::default(),
            ending: Condvar::new(),
            host,
            deadline,
        });
        let watcher = shared.clone();
        let thread = thread::Builder::new()
            .name("nccl-watchdog".into())
            .spawn(move || watcher.watch());
        let thread = thread.map_err(|error| {
            Error::Communication(format!("cannot start NCCL's watchdog: {error}"))
        })?;
        Ok(Self {
            shared,
            thread: Some(thread),
        })
    }

    /// Takes over the end of `comm`'s life.
    pub(super) fn adopt(&self, comm: Arc<Comm>) {
        self.shared.lock().comms.push(comm);
    }

    /// Starts the clock on a call that is about to be made.
    pub(super) fn watch(&self, operation: &'static str) -> Arc<Watched> {
        let call = Watched {
            operation,
            since: Instant::now(),
            done: OnceLock::new(),
            buffers: Mutex::default(),
        };
        self.shared.lock().calls.push_mut(Arc::new(call)).clone()
    }

    /// Fails if NCCL has been aborted, and says why.
    pub(super) fn check(&self) -> Result<()> {
        match &self.shared.lock().failure {
            None => Ok(()),
            Some(Failure::OfRank(rank)) => Err(Error::PeerFailed(*rank)),
            Some(Failure::Other(message)) => Err(Error::Communication(message.clone())),
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.shared.lock().ended = Some(Instant::now());
        self.shared.ending.notify_all();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn watch(&self) {
        let mut state = self.lock();
        loop {
            state
                .calls
                .retain(|call| !call.done.get().is_some_and(|done| done.is_complete()));
            state.failure = self.find_failure(&state);
            let is_over = state
                .ended
                .is_some_and(|ended| state.calls.is_empty() || ended.elapsed() > GRACE);
            if is_over || state.failure.is_some() {
                break;
            }
            state = self
                .ending
                .wait_timeout(state, POLL_INTERVAL)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        let comms = std::mem::take(&mut state.comms);
        drop(state);
        abort_all(comms);
    }

    fn find_failure(&self, state: &State) -> Option<Failure> {
        let oldest = state.calls.first()?;
        if let Some(rank) = self.host.failed_rank() {
            return Some(Failure::OfRank(rank));
        }
        if let Some(error) = state
            .comms
            .iter()
            .find_map(|comm| comm.check_health().err())
        {
            return Some(Failure::Other(error.to_string()));
        }
        (oldest.since.elapsed() > self.deadline).then(|| {
            Failure::Other(format!(
                "NCCL did not finish `{}` within {:.0?}, and was aborted; check the GPUs and the network, \
                 or raise run.deadline_seconds",
                oldest.operation, self.deadline
            ))
        })
    }
}

/// Aborts all at once, since one abort may wait for another communicator's kernel. One that hangs is left behind.
fn abort_all(comms: Vec<Arc<Comm>>) {
    let (running, all_ended) = mpsc::channel::<()>();
    for comm in comms {
        let running = running.clone();
        let abort = move || {
            comm.abort();
            drop(running);
        };
        // Without a thread the communicator is left to the end of the process, as one that hangs is.
        let _ = thread::Builder::new()
            .name("nccl-abort".into())
            .spawn(abort);
    }
    drop(running);
    let _ = all_ended.recv_timeout(GRACE);
}
