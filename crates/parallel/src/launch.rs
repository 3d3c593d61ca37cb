//! Starts ranks: as threads, or as the processes of a launcher.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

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
        self.rank
            .iter()
            .try_for_each(|rank| write!(f, "rank {rank}: "))?;
        self.error.fmt(f)
    }
}

impl<E: fmt::Display + fmt::Debug> std::error::Error for RankFailure<E> {}

fn before_start<E: From<Error>>(error: Error) -> RankFailure<E> {
    RankFailure {
        rank: None,
        error: error.into(),
    }
}

/// The threads that each of `ranks` ranks in this process gets: `wanted`, or else an equal share of the cores.
pub fn threads_per_rank(ranks: usize, wanted: Option<usize>) -> Result<usize, Error> {
    if !(1..=MOST_RANKS).contains(&ranks) {
        return Err(Error::Layout(format!(
            "one process can run 1 to {MOST_RANKS} ranks, not {ranks}; lower dp, tp or pp, or use mpirun"
        )));
    }
    let threads = wanted
        .unwrap_or_else(|| (thread::available_parallelism().map_or(1, usize::from) / ranks).max(1));
    if !(1..=MOST_THREADS / ranks).contains(&threads) {
        return Err(Error::Layout(format!(
            "each rank can have 1 to {} threads, not {threads}",
            MOST_THREADS / ranks
        )));
    }
    Ok(threads)
}

/// A rank's threads, which have ended once this is dropped. Rayon does not wait for them, and a graphics driver frees a
/// thread's state twice if that thread is still ending while the process exits.
struct Pool {
    /// Dropped first, which tells the threads to end.
    rayon: ThreadPool,
    _threads: Joined,
}

struct Joined(Vec<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| _ = thread.join());
    }
}

fn pool(rank: usize, threads: usize) -> Result<Pool, Error> {
    let mut started = Joined(Vec::new());
    let builder = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .spawn_handler(|worker| {
            let thread = thread::Builder::new()
                .name(format!("rank-{rank}.{}", worker.index()))
                .stack_size(8 << 20);
            thread
                .spawn(|| worker.run())
                .map(|thread| started.0.push(thread))
        });
    let rayon = builder.build().map_err(|error| {
        Error::Communication(format!(
            "cannot start threads ({error}); use fewer ranks or threads"
        ))
    })?;
    Ok(Pool {
        rayon,
        _threads: started,
    })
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
        return as_process(job, session, threads, rank_main)
            .map(|result| vec![result])
            .inspect_err(|_| job.fail());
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
    let pool = threads
        .and_then(|threads| pool(rank, threads))
        .map_err(before_start)?;
    let world = Postal::all(post.clone(), &session.next_world(), rank, job.processes());
    let result = pool.rayon.install(|| {
        post.begin(true);
        let result = run_rank(world.clone(), &rank_main)?;
        // So that success means that of all ranks, and a rank that ends early is seen to.
        world.exchange("the end of the run", Vec::new())?;
        Ok(result)
    });
    post.begin(false);
    result.map_err(|error| RankFailure {
        rank: Some(rank),
        error,
    })
}

/// [`launch`], with the ranks as threads of this process whatever started it.
pub fn launch_threads<T: Send, E: From<Error> + Send>(
    ranks: usize,
    threads: Option<usize>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<Vec<T>, RankFailure<E>> {
    let threads = threads_per_rank(ranks, threads).map_err(before_start)?;
    let pools = (0..ranks)
        .map(|rank| pool(rank, threads))
        .collect::<Result<Vec<_>, _>>()
        .map_err(before_start)?;
    let hub = Hub::new(ranks);
    let run = |rank| {
        hub.begin();
        let result = run_rank(Postal::all(hub.clone(), "world", rank, ranks), &rank_main);
        hub.end(rank, result.is_err());
        result
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let spawn = |rank: usize| {
            let pool = &pools[rank].rayon;
            scope.spawn(move || pool.install(|| run(rank)))
        };
        let handles: Vec<_> = (0..ranks).map(spawn).collect();
        handles
            .into_iter()
            .map(|handle| {
                handle
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    });
    let rank = hub.first_failed().unwrap_or(0);
    results.swap(0, rank);
    results
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|error| RankFailure {
            rank: (ranks > 1).then_some(rank),
            error,
        })
}

#[test]
fn the_threads_of_ranks_have_ended_when_a_launch_returns() {
    struct SlowToEnd(#[expect(dead_code)] Arc<()>);
    impl Drop for SlowToEnd {
        fn drop(&mut self) {
            thread::sleep(std::time::Duration::from_millis(200));
        }
    }
    thread_local!(static STATE: std::cell::Cell<Option<SlowToEnd>> = const { std::cell::Cell::new(None) });
    let alive = Arc::new(());
    let rank_main = |_| {
        Ok::<_, Error>(rayon::broadcast(|_| {
            STATE.set(Some(SlowToEnd(alive.clone())))
        }))
    };
    launch_threads(2, Some(2), rank_main).unwrap();
    assert_eq!(Arc::strong_count(&alive), 1);
}
