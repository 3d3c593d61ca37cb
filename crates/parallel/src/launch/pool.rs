//! The threads that one rank computes on.

use std::thread::{self, JoinHandle};

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

const MOST_THREADS: usize = 4096;
const MOST_RANKS: usize = 256;
const STACK_BYTES: usize = 8 << 20;

/// The threads that each of `ranks` ranks in this process gets: `wanted`, or else an equal share of
/// the cores.
pub fn threads_per_rank(ranks: usize, wanted: Option<usize>) -> Result<usize> {
    if !(1..=MOST_RANKS).contains(&ranks) {
        return Err(Error::Layout(format!(
            "one process can run 1 to {MOST_RANKS} ranks, not {ranks}; lower dp, tp or pp, or use mpirun"
        )));
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = wanted.unwrap_or((cores / ranks).max(1));
    let most = MOST_THREADS / ranks;
    if !(1..=most).contains(&threads) {
        return Err(Error::Layout(format!(
            "each rank can have 1 to {most} threads, not {threads}"
        )));
    }
    Ok(threads)
}

/// A rank's threads, which have ended once this is dropped. Rayon does not wait for them, and a
/// graphics driver frees a thread's state twice if that thread is still ending while the process exits.
pub(super) struct Pool {
    /// Dropped first, which tells the threads to end.
    rayon: ThreadPool,
    _threads: JoinOnDrop,
}

struct JoinOnDrop(Vec<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        for thread in self.0.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Pool {
    pub(super) fn new(rank: usize, threads: usize) -> Result<Self> {
        let mut started = JoinOnDrop(Vec::new());
        let spawn = |worker: ThreadBuilder| {
            let name = format!("rank-{rank}.{}", worker.index());
            let thread = thread::Builder::new().name(name).stack_size(STACK_BYTES);
            started.0.push(thread.spawn(|| worker.run())?);
            Ok(())
        };
        match ThreadPoolBuilder::new()
            .num_threads(threads)
            .spawn_handler(spawn)
            .build()
        {
            Ok(rayon) => Ok(Self {
                rayon,
                _threads: started,
            }),
            Err(error) => Err(Error::Communication(format!(
                "cannot start threads ({error}); use fewer ranks or threads"
            ))),
        }
    }

    /// Runs `work` on one of the pool's threads, so that its kernels use the others.
    pub(super) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.rayon.install(work)
    }
}
