//! Starting and ending MPI.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives};

use super::progress::ProgressEngine;
use super::transport::MpiTransport;
use super::watchdog::Watchdog;
use crate::comm::host::HostCommunicator;
use crate::error::{Error, Result};
use crate::process::{Process, order_by_host};

/// Bytes for a process's description, so that one collective of a fixed size gathers them all.
const DESCRIPTION_BYTES: usize = 384;

const FINALIZE_LIMIT: Duration = Duration::from_secs(60);
const ABORT_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Session {
    pub transport: Arc<MpiTransport>,
    /// All processes, for what they do outside any launch.
    pub job_group: Arc<HostCommunicator>,
    pub rank: usize,
    /// By rank.
    pub processes: Vec<Process>,
    launches: AtomicU64,
}

impl Session {
    pub(crate) fn start(deadline: Duration) -> Result<Self> {
        let message =
            "error: not all processes joined MPI in time; look for a node that did not start";
        let _watchdog = Watchdog::new(deadline, message, 1);
        let world = initialize()?;

        let by_mpi_rank = describe_all(&world)?;
        let to_mpi = order_by_host(&by_mpi_rank);
        let processes: Vec<_> = to_mpi
            .iter()
            .map(|&mpi_rank| by_mpi_rank[mpi_rank].clone())
            .collect();
        let engine = ProgressEngine::new(world.rank() as usize, to_mpi, deadline);
        let rank = engine.rank;
        let transport = Arc::new(MpiTransport::new(engine, processes.clone()));

        let polled = transport.clone();
        let spawned = thread::Builder::new()
            .name("mpi".into())
            .spawn(move || polled.poll_in_background());
        spawned.map_err(|error| Error::Communication(format!("cannot start a thread: {error}")))?;

        let job_group = Arc::new(HostCommunicator::all(
            transport.clone(),
            "job",
            rank,
            processes.len(),
        ));
        Ok(Self {
            transport,
            job_group,
            rank,
            processes,
            launches: AtomicU64::new(0),
        })
    }

    /// A new group of all ranks, for one launch.
    pub(crate) fn next_world(&self) -> HostCommunicator {
        let name = match self.launches.fetch_add(1, Relaxed) {
            0 => "world".into(),
            earlier => format!("world {}", earlier + 1),
        };
        HostCommunicator::all(
            self.transport.clone(),
            &name,
            self.rank,
            self.processes.len(),
        )
    }

    /// Ends MPI in good order, which all processes must have agreed to. `status` is the exit status
    /// if that hangs.
    pub(crate) fn finalize(&self, status: i32) {
        let _watchdog = Watchdog::new(FINALIZE_LIMIT, "warning: MPI did not end in time", status);
        let mut engine = self.transport.engine();
        if engine.is_closed {
            return;
        }
        while !engine.is_idle() {
            engine.poll();
        }
        engine.is_closed = true;
        // SAFETY: MPI was initialized, no request is active, and a closed engine calls it no more.
        #[expect(unsafe_code)]
        unsafe {
            mpi::ffi::MPI_Finalize()
        };
    }

    /// Has the launcher end every process, stopped ones included.
    pub(crate) fn abort(&self, status: i32) -> ! {
        let _watchdog = Watchdog::new(ABORT_LIMIT, "warning: MPI did not abort in time", status);
        let _no_other_calls = self.transport.engine();
        SimpleCommunicator::world().abort(status)
    }
}

fn initialize() -> Result<SimpleCommunicator> {
    // Calls never overlap, but over UCX Open MPI is safe from several threads only at this level.
    let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Multiple) else {
        return Err(Error::Misuse(
            "MPI is already in use in this program; leave starting it to Ashloom".into(),
        ));
    };
    let world = universe.world();
    // Dropping it would wait for every other process.
    mem::forget(universe);
    if threading < Threading::Serialized {
        return Err(Error::Layout(
            "this MPI library cannot be called from several threads; use one that can".into(),
        ));
    }
    Ok(world)
}

/// Every process, in MPI's order.
fn describe_all(world: &SimpleCommunicator) -> Result<Vec<Process>> {
    let host = mpi::environment::processor_name().unwrap_or_default();
    let mut own = serde_json::to_vec(&Process::this(host)).unwrap_or_default();
    own.resize(DESCRIPTION_BYTES, b' ');

    let mut all = vec![0u8; DESCRIPTION_BYTES * world.size() as usize];
    world.all_gather_into(&own[..], &mut all[..]);
    let parsed: Result<_, _> = all
        .chunks(DESCRIPTION_BYTES)
        .map(serde_json::from_slice)
        .collect();
    parsed.map_err(|_| {
        Error::Layout(
            "the processes are not all the same program; start one build on every node".into(),
        )
    })
}
