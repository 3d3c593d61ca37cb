//! Keeps a rank's threads from sleeping between kernels.
//!
//! Rayon puts a thread to sleep after some microseconds without work, which is less than the gap between two kernels.
//! Waking the thread takes as long as a small kernel, and in a virtual machine Linux often wakes it on the core that
//! is already busy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rayon::Yield;

/// A thread that finds no work for this long goes back to rayon, so that waiting for another rank burns no core.
const PATIENCE: Duration = Duration::from_millis(2);

/// While this lives, the other threads of the caller's pool look for work and do not sleep.
pub(crate) struct KeepAwake {
    is_over: Arc<AtomicBool>,
}

impl KeepAwake {
    /// `None` if the caller is in no pool, or alone in its pool.
    pub(crate) fn start() -> Option<Self> {
        let caller = rayon::current_thread_index()?;
        if rayon::current_num_threads() == 1 {
            return None;
        }

        let is_over = Arc::new(AtomicBool::new(false));
        let seen_by_threads = is_over.clone();
        rayon::spawn_broadcast(move |thread| {
            if thread.index() != caller {
                work_until(&seen_by_threads);
            }
        });
        Some(Self { is_over })
    }
}

impl Drop for KeepAwake {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

/// A thread may begin this in the middle of a job that the caller waits for. Running out of patience then ends the wait.
fn work_until(is_over: &AtomicBool) {
    let mut last_work = Instant::now();
    while !is_over.load(Ordering::Relaxed) && last_work.elapsed() < PATIENCE {
        match rayon::yield_now() {
            Some(Yield::Executed) => last_work = Instant::now(),
            // With more threads than cores, one that has work gets this core.
            _ => thread::yield_now(),
        }
    }
}
