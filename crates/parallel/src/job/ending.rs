//! How the processes of a job end: all in good order, or all at once.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use crate::comm::Communicator;
use crate::comm::mpi::Session;

/// Time for the others to hear of a failure and log it.
const GRACE: Duration = Duration::from_millis(500);

static HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// `report` prints this process's error, if it has one. Only the first call does anything.
pub(super) fn end(session: &Session, status: i32, report: Option<impl FnOnce()>) {
    if HAS_ENDED.swap(true, SeqCst) {
        return;
    }
    session.transport.begin(false);

    if let Some(report) = report {
        fail_and_wait(session);
        report();
        session.abort(status);
    }

    // Finalizing would wait for ever for a process that does not come to it.
    let Err(error) = session
        .job_group
        .exchange("the end of the program", Vec::new())
    else {
        return session.finalize(status);
    };
    let is_first_failure = session.transport.failed().is_none();
    fail_and_wait(session);
    if is_first_failure {
        eprintln!("error: rank {}: {error}", session.rank);
    }
    session.abort(1);
}

/// Tells the others of a failure, and then leaves it to the process that failed first to end the job.
fn fail_and_wait(session: &Session) {
    session.transport.fail();
    sleep(GRACE);
    if session.transport.failed() != Some(session.rank) {
        // That process is about to end this one, with the right status.
        sleep(10 * GRACE);
    }
}
