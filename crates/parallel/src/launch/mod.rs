//! Starts ranks: as threads, or as the processes of a launcher.
//!
//! Either way a rank computes on a pool of threads of its own, and the transport is tested on known
//! values before the rank's code sees it.

mod awake;
mod failure;
mod pool;
#[cfg(feature = "mpi")]
mod process;
mod rank;
#[cfg(test)]
mod tests;
mod threads;

use std::sync::Arc;

pub(crate) use awake::KeepAwake;
pub use failure::RankFailure;
pub use pool::threads_per_rank;
pub use threads::launch_threads;

use crate::comm::Communicator;
use crate::error::Error;
use crate::job::Job;

/// Runs `rank_main` on `ranks` ranks, and returns the results of those in this process, in rank order.
///
/// Under `mpirun` or `srun` each process is one of the ranks; otherwise they are threads. Each computes
/// on its own pool of `threads` threads, by default its share of the cores. When one fails or panics,
/// the others stop at their next communication.
#[doc(alias = "spawn", alias = "torchrun")]
pub fn launch<T: Send, E: From<Error> + Send>(
    ranks: usize,
    threads: Option<usize>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<Vec<T>, RankFailure<E>> {
    let job = Job::current().map_err(RankFailure::before_start)?;
    job.check_ranks(ranks).map_err(RankFailure::before_start)?;

    #[cfg(feature = "mpi")]
    if let Some(session) = &job.session {
        let threads = threads.unwrap_or_else(|| job.share_of_cores());
        let result = process::run_as_rank(session, threads, rank_main);
        if result.is_err() {
            job.fail();
        }
        return Ok(vec![result?]);
    }
    launch_threads(ranks, threads, rank_main)
}
