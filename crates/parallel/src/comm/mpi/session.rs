//! Starting and ending MPI.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use mpi::Threading;
use mpi::traits::{Communicator as _, CommunicatorCollectives};

use super::MpiPost;
use super::office::Office;
use crate::job::{Process, order_by_host};
use crate::{Error, Result};

/// Bytes for a process's description, so that one collective of a fixed size gathers them.
const DESCRIPTION_BYTES: usize = 384;

pub(crate) struct Session {
    pub post: Arc<MpiPost>,
    pub rank: usize,
    /// By rank.
    pub processes: Vec<Process>,
    launches: AtomicU64,
}

/// Ends the process if this is not dropped in time. It guards the calls into MPI that block.
struct Watchdog {
    _alive: Sender<()>,
}

impl Watchdog {
    fn new(limit: Duration, message: &'static str, status: i32) -> Self {
        let (alive, dropped) = channel();
        thread::spawn(move || {
            if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                eprintln!("{message}");
                // SAFETY: `_exit` takes no pointer, and runs none of the handlers that could be what is stuck.
                #[expect(unsafe_code)]
                unsafe {
                    libc::_exit(status)
                }
            }
        });
        Self { _alive: alive }
    }
}

impl Session {
    pub(crate) fn start(deadline: Duration) -> Result<Self> {
        let _watchdog = Watchdog::new(
            deadline,
            "error: not all processes joined MPI in time; look for a node that did not start",
            1,
        );
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| {
                Error::Misuse(
                    "MPI is already in use in this program; leave starting it to Ashloom".into(),
                )
            })?;
        let world = universe.world();
        // Dropping it would wait for every other process.
        std::mem::forget(universe);
        if threading < Threading::Serialized {
            return Err(Error::Layout(
                "this MPI library cannot be called from several threads; use one that can".into(),
            ));
        }
        let mut own = serde_json::to_vec(&Process::this(
            mpi::environment::processor_name().unwrap_or_default(),
        ))
        .unwrap_or_default();
        own.resize(DESCRIPTION_BYTES, b' ');
        let mut all = vec![0u8; DESCRIPTION_BYTES * world.size() as usize];
        world.all_gather_into(&own[..], &mut all[..]);
        let all: Vec<Process> = all
            .chunks(DESCRIPTION_BYTES)
            .map(serde_json::from_slice)
            .collect::<Result<_, _>>()
            .map_err(|_| {
                Error::Layout(
                    "the processes are not all the same program; start one build on every node"
                        .into(),
                )
            })?;

        let order = order_by_host(&all);
        let processes: Vec<_> = order.iter().map(|&index| all[index].clone()).collect();
        let office = Office::new(world.rank() as usize, order, deadline);
        let (rank, places) = (
            office.rank,
            processes.iter().map(Process::to_string).collect(),
        );
        let post = Arc::new(MpiPost {
            office: Mutex::new(office),
            places,
            own_thread: Mutex::new(thread::current().id()),
            waits: 0.into(),
        });
        let served = post.clone();
        let thread = thread::Builder::new()
            .name("mpi".into())
            .spawn(move || served.serve());
        thread.map_err(|error| Error::Communication(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            post,
            rank,
            processes,
            launches: 0.into(),
        })
    }

    /// A name for the next group of all ranks.
    pub(crate) fn next_world(&self) -> String {
        match self.launches.fetch_add(1, Relaxed) {
            0 => "world".into(),
            earlier => format!("world {}", earlier + 1),
        }
    }

    /// Ends MPI in good order. All processes must have agreed to. `status` is the exit status if that hangs.
    pub(crate) fn finalize(&self, status: i32) {
        let _watchdog = Watchdog::new(
            Duration::from_secs(60),
            "warning: MPI did not end in time",
            status,
        );
        let mut office = self.post.lock();
        while !office.is_idle() {
            office.poll();
        }
        if !std::mem::replace(&mut office.is_closed, true) {
            // SAFETY: MPI was initialized, no request is active, and a closed office calls it no more.
            #[expect(unsafe_code)]
            unsafe {
                mpi::ffi::MPI_Finalize()
            };
        }
    }
}

/// Has the launcher end every process, stopped ones included.
pub(crate) fn abort(session: &Session, status: i32) -> ! {
    let _watchdog = Watchdog::new(
        Duration::from_secs(10),
        "warning: MPI did not abort in time",
        status,
    );
    let _no_other_calls = session.post.lock();
    mpi::topology::SimpleCommunicator::world().abort(status)
}
