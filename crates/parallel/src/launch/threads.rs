//! Ranks as threads of this process. The thread that starts them watches for one that hangs.

use std::io::{self, Write};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;
use std::{process, thread};

use super::failure::RankFailure;
use super::pool::{Pool, threads_per_rank};
use super::rank::run_rank;
use crate::comm::{Communicator, HostCommunicator, ThreadTransport};
use crate::error::Error;
use crate::job;

/// Time is counted in these steps, so a process that is suspended as a whole misses no deadline.
const TICK: Duration = Duration::from_millis(100);
/// How long a rank that has missed the deadline has to end.
const GRACE: Duration = Duration::from_secs(10);

/// [`launch`](crate::launch), with the ranks as threads of this process whatever started it.
///
/// A rank that keeps others waiting past the [deadline](crate::Job::set_deadline) without making
/// progress fails the launch. A thread cannot be killed, so if that rank has not returned ten seconds
/// later, the error is printed and the process exits with status 1.
pub fn launch_threads<T: Send, E: From<Error> + Send>(
    ranks: usize,
    threads: Option<usize>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<Vec<T>, RankFailure<E>> {
    launch_watched(ranks, threads, job::deadline, rank_main)
}

/// `deadline` is asked again and again, since a rank may change it.
pub(super) fn launch_watched<T: Send, E: From<Error> + Send>(
    ranks: usize,
    threads: Option<usize>,
    deadline: impl Fn() -> Duration,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<Vec<T>, RankFailure<E>> {
    let threads = threads_per_rank(ranks, threads).map_err(RankFailure::before_start)?;
    let pools: Result<Vec<_>, _> = (0..ranks).map(|rank| Pool::new(rank, threads)).collect();
    let pools = pools.map_err(RankFailure::before_start)?;

    let transport = ThreadTransport::new(ranks);
    let run = |rank| {
        transport.begin();
        let world = HostCommunicator::all(transport.clone(), "world", rank, ranks);
        let result = run_rank(Arc::new(world), &rank_main);
        transport.end(rank, result.is_err());
        result
    };

    let mut results = Vec::new();
    thread::scope(|scope| {
        // Nothing is sent: the channel closes when the last rank has ended.
        let (running, all_ended) = channel();
        let mut handles = Vec::new();
        for (rank, pool) in pools.iter().enumerate() {
            let running = running.clone();
            handles.push(scope.spawn(move || {
                let _running = running;
                pool.run(|| run(rank))
            }));
        }
        drop(running);

        let stuck = watch(&transport, &all_ended, deadline);
        for handle in handles {
            results.push(handle.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        if let Some((rank, error)) = stuck {
            results[rank] = Err(error.into());
        }
    });

    // The others only failed because of the first, so its error is put in front.
    let first_failed = transport.first_failed().unwrap_or(0);
    results.swap(0, first_failed);
    let values: Result<_, E> = results.into_iter().collect();
    values.map_err(|error| RankFailure {
        rank: (ranks > 1).then_some(first_failed),
        error,
    })
}

/// Returns once all ranks have ended, with the one that missed the deadline if any did.
fn watch(
    transport: &ThreadTransport,
    all_ended: &Receiver<()>,
    deadline: impl Fn() -> Duration,
) -> Option<(usize, Error)> {
    let still_run_after = |time| all_ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    while still_run_after(TICK) {
        let deadline = deadline();
        let Some(rank) = transport.watch(TICK, deadline) else {
            continue;
        };
        let error = Error::Communication(format!(
            "it has made no progress for {deadline:.0?} while other ranks wait for it; look at its log, \
             or raise run.deadline_seconds"
        ));
        if still_run_after(GRACE) {
            let _ = writeln!(io::stderr(), "error: rank {rank}: {error}");
            process::exit(1);
        }
        return Some((rank, error));
    }
    None
}
