//! This process as one rank of an MPI job.

use std::sync::Arc;

use super::failure::RankFailure;
use super::pool::{Pool, threads_per_rank};
use super::rank::run_rank;
use crate::comm::Communicator;
use crate::comm::mpi::Session;
use crate::error::Error;

pub(super) fn run_as_rank<T: Send, E: From<Error> + Send>(
    session: &Session,
    threads: usize,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E> + Sync,
) -> Result<T, RankFailure<E>> {
    let threads = threads_per_rank(1, Some(threads)).map_err(RankFailure::before_start)?;
    let pool = Pool::new(session.rank, threads).map_err(RankFailure::before_start)?;
    let world = Arc::new(session.next_world());

    let result = pool.run(|| {
        session.transport.begin(true);
        let value = run_rank(world.clone(), &rank_main)?;
        // With this barrier, success means that of all ranks, and a rank that ends early is noticed.
        world.exchange("the end of the run", Vec::new())?;
        Ok(value)
    });
    // Between launches a process may download or tokenize, which reports no progress.
    session.transport.begin(false);
    result.map_err(|error| RankFailure {
        rank: Some(session.rank),
        error,
    })
}
