//! Starts ranks: as threads, or as the processes of a launcher.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use burn::tensor::Device;
use rayon::ThreadPool;

use crate::comm::{Communicator, Hub, Postal, self_test};
use crate::{Error, Job};

const MOST_THREADS: usize = 4096;
const MOST_RANKS: usize = 256;

/// The error of the rank that failed first. The others stopped because of it.
///
/// Where ranks are processes, each gets its own error, which on the others names that rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct RankFailure<E> {
    /// The rank that the error is from, or `None` if there was only one or none could start.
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

fn before_start<E: From<Error>>(error: Error) -> RankFailure<E> {
    RankFailure { rank: None, error: error.into() }
}

/// The threads that each of `ranks` ranks in this process gets: `wanted`, or else an equal share of the cores.
pub fn threads_per_rank(ranks: usize, wanted: Option<usize>) -> Result<usize, Error> {
    if !(1..=MOST_RANKS).contains(&ranks) {
        return Err(Error::Layout(format!(
            "one process can run 1 to {MOST_RANKS} ranks, not {ranks}; lower dp, tp or pp, or use mpirun"
        )));
    }
    let threads = wanted.unwrap_or_else(|| (thread::available_parallelism().map_or(1, usize::from) / ranks).max(1));
    if !(1..=MOST_THREADS / ranks).contains(&threads) {
        return Err(Error::Layout(format!("each rank can have 1 to {} threads, not {threads}", MOST_THREADS / ranks)));
    }
    Ok(threads)
}

fn pool(rank: usize, threads: usize) -> Result<ThreadPool, Error> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20);
    let pool = builder.thread_name(move |thread| format!("rank-{rank}.{thread}")).build();
    pool.map_err(|error| Error::Communication(format!("cannot start threads ({error}); use fewer ranks or threads")))
}

/// Tests the transport, then runs the rank. A panic becomes an error.
fn run_rank<T, E: From<Error>>(
    world: Postal,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E>,
) -> Result<T, E> {
    if world.size() > 1 {
        self_test(&world, &Device::flex())?;
    }
    catch_unwind(AssertUnwindSafe(|| rank_main(Arc::new(world))))
        .unwrap_or_else(|panic| Err(Error::of_panic(&*panic).into()))
}

/// Runs `rank_main` on `ranks` ranks, and returns the results of those in this process, in rank order.
///
/// Under `mpirun` or `srun` each process is one of the ranks; otherwise they are threads. Each computes on its own pool
/// of `threads` threads, by default its share of the cores. When one fails or panics, the others stop at their next
/// communication.
pub fn launch<T: Send, E: From<Error> + Send>(
    ranks: usize,
    threads: Option<usize>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<Vec<T>, RankFailure<E>> {
    let job = Job::current().map_err(before_start)?;
    job.check_ranks(ranks).map_err(before_start)?;
    #[cfg(feature = "mpi")]
    if let Some(session) = &job.session {
        return as_process(job, session, threads, rank_main).map(|result| vec![result]).inspect_err(|_| job.fail());
    }
    launch_threads(ranks, threads, rank_main)
}

#[cfg(feature = "mpi")]
fn as_process<T: Send, E: From<Error> + Send>(
    job: &Job,
    session: &crate::comm::mpi::Session,
    threads: Option<usize>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<T, RankFailure<E>> {
    let (rank, post) = (job.index(), &session.post);
    let threads = threads_per_rank(1, threads.or(Some(job.share_of_cores())));
    let pool = threads.and_then(|threads| pool(rank, threads)).map_err(before_start)?;
    let world = Postal::all(post.clone(), &session.next_world(), rank, job.processes());
    let result = pool.install(|| {
        post.begin(true);
        let result = run_rank(world.clone(), &rank_main)?;
        // So that success means that of all ranks, and a rank that ends early is seen to.
        world.exchange("the end of the run", Vec::new())?;
        Ok(result)
    });
    post.begin(false);
    result.map_err(|error| RankFailure { rank: Some(rank), error })
}

/// [`launch`], with the ranks as threads of this process whatever started it.
pub fn launch_threads<T: Send, E: From<Error> + Send>(
    ranks: usize,
    threads: Option<usize>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<Vec<T>, RankFailure<E>> {
    let threads = threads_per_rank(ranks, threads).map_err(before_start)?;
    let pools = (0..ranks).map(|rank| pool(rank, threads)).collect::<Result<Vec<_>, _>>().map_err(before_start)?;
    let hub = Hub::new(ranks);
    let run = |rank| {
        hub.begin();
        let result = run_rank(Postal::all(hub.clone(), "world", rank, ranks), &rank_main);
        hub.end(rank, result.is_err());
        result
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let spawn = |(rank, pool): (usize, _)| scope.spawn(move || ThreadPool::install(pool, || run(rank)));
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
