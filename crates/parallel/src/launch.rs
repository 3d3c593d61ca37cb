//! Starts ranks as threads.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use crate::Error;
use crate::comm::{Communicator, Hub, Local};

const MOST_THREADS: usize = 4096;
const MOST_RANKS: usize = 256;

/// The error of the rank that failed first. The others stopped because of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct RankFailure<E> {
    /// That rank, or `None` if there was only one or none could start.
    pub rank: Option<usize>,
    /// Its error.
    pub error: E,
}

impl<E: fmt::Display> fmt::Display for RankFailure<E> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.rank.iter().try_for_each(|rank| write!(f, "rank {rank}: "))?;
        self.error.fmt(f)
    }
}

impl<E: fmt::Display + fmt::Debug> std::error::Error for RankFailure<E> {}

/// The threads that each of `ranks` local ranks gets: `wanted`, or else an equal share of the cores.
pub(crate) fn threads_per_rank(ranks: usize, wanted: Option<usize>) -> Result<usize, Error> {
    if !(1..=MOST_RANKS).contains(&ranks) {
        return Err(Error::Layout(format!(
            "one process can run 1 to {MOST_RANKS} ranks, not {ranks}; lower dp, tp or pp"
        )));
    }
    let threads = wanted.unwrap_or_else(|| (thread::available_parallelism().map_or(1, usize::from) / ranks).max(1));
    if !(1..=MOST_THREADS / ranks).contains(&threads) {
        return Err(Error::Layout(format!("each rank can have 1 to {} threads, not {threads}", MOST_THREADS / ranks)));
    }
    Ok(threads)
}

/// Runs `rank_main` on `ranks` ranks in this process, and returns their results in rank order.
///
/// Each rank computes on its own pool of `threads` threads; by default they share the cores equally. When one fails
/// or panics, the others stop at their next communication.
pub fn launch<T: Send, E: From<Error> + Send>(
    ranks: usize,
    threads: Option<usize>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<Vec<T>, RankFailure<E>> {
    let before_start = |error: Error| RankFailure { rank: None, error: error.into() };
    let threads = threads_per_rank(ranks, threads).map_err(before_start)?;
    let pool = |rank| {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20);
        let pool = builder.thread_name(move |thread| format!("rank-{rank}.{thread}")).build();
        pool.map_err(|error| {
            Error::Communication(format!("cannot start threads ({error}); use fewer ranks or threads"))
        })
    };
    let pools = (0..ranks).map(pool).collect::<Result<Vec<_>, _>>().map_err(before_start)?;

    let hub = Hub::new(ranks);
    let run = |rank| {
        hub.begin();
        let result = catch_unwind(AssertUnwindSafe(|| rank_main(Arc::new(Local::world(hub.clone(), rank)))));
        let result = result.unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::Panicked(message.unwrap_or("no message").to_owned()).into())
        });
        hub.end(rank, result.is_err());
        result
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let spawn = |(rank, pool): (usize, _)| scope.spawn(move || rayon::ThreadPool::install(pool, || run(rank)));
        let handles: Vec<_> = pools.iter().enumerate().map(spawn).collect();
        handles
            .into_iter()
            .map(|handle| handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    let rank = hub.first_failed().unwrap_or(0);
    results.swap(0, rank);
    results
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|error| RankFailure { rank: (ranks > 1).then_some(rank), error })
}
