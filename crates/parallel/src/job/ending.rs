//! How the processes of a job end: all in good order, or all at once.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use super::{JOB, Job};
use crate::comm::mpi::abort;

/// Time for the others to hear of a failure and log it.
const GRACE: Duration = Duration::from_millis(500);

static HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// Ends the job when the process exits, for a program that does not call [`Job::conclude`].
pub(super) fn at_exit() {
    extern "C" fn handler() {
        if let Some(Ok(job)) = JOB.get() {
            end(job, 0, None::<fn()>);
        }
    }
    // SAFETY: the handler is a plain function, valid for the life of the process.
    #[expect(unsafe_code)]
    unsafe {
        libc::atexit(handler)
    };
}

pub(super) fn end(job: &Job, status: i32, report: Option<impl FnOnce()>) {
    let Some(session) = job
        .session
        .as_ref()
        .filter(|_| !HAS_ENDED.swap(true, SeqCst))
    else {
        return;
    };
    session.post.begin(false);
    // Finalizing would wait for ever for a process that does not come to it.
    let late_error = match report
        .is_none()
        .then(|| job.exchange("the end of the program", ()))
    {
        Some(Ok(_)) => return session.finalize(status),
        other => other.and_then(Result::err),
    };
    let had_failed = session.post.failed().is_some();
    job.fail();
    sleep(GRACE);
    if session.post.failed() != Some(job.index) {
        // The process that failed first is about to end this one, with the right status.
        sleep(10 * GRACE);
    }
    match (report, late_error) {
        (Some(report), _) => {
            report();
            abort(session, status)
        }
        (None, error) => {
            error
                .filter(|_| !had_failed)
                .inspect(|error| eprintln!("error: rank {}: {error}", job.index));
            abort(session, 1)
        }
    }
}
