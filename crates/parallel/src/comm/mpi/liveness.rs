//! What a process knows of who is alive, who is at work, and who waits for whom.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::frame::{Answer, Wait};

/// A longer gap between two polls means that the process was suspended, and does not count.
const LONGEST_TICK: Duration = Duration::from_millis(250);

pub(super) struct Liveness {
    /// The time for which this process has run. So a job that is suspended as a whole misses no deadline.
    pub clock: Duration,
    last_tick: Instant,
    pub deadline: Duration,
    /// When this rank last did something, or `None` while it does work that reports no progress.
    last_progress: Option<Duration>,
    /// How many of this process's threads are waiting.
    pub waiters: usize,
    /// What the rank's own thread waits for, once that has lasted long.
    pub own_wait: Option<Wait>,
    /// By rank: when it last answered a ping, and what.
    pub answers: HashMap<usize, (Duration, Answer)>,
    /// A chain of waits that has led back to this rank.
    pub deadlock: Option<Vec<Wait>>,
}

impl Liveness {
    pub(super) fn new(deadline: Duration) -> Self {
        Self {
            clock: Duration::ZERO,
            last_tick: Instant::now(),
            deadline,
            last_progress: None,
            waiters: 0,
            own_wait: None,
            answers: HashMap::new(),
            deadlock: None,
        }
    }

    pub(super) fn tick(&mut self) {
        let now = Instant::now();
        self.clock += (now - self.last_tick).min(LONGEST_TICK);
        self.last_tick = now;
    }

    /// While progress is expected, a rank that reports none is taken to hang.
    pub(super) fn expect_progress(&mut self, is_expected: bool) {
        self.last_progress = is_expected.then_some(self.clock);
    }

    pub(super) fn note_progress(&mut self) {
        if let Some(last_progress) = &mut self.last_progress {
            *last_progress = self.clock;
        }
    }

    /// For how long this rank has neither waited nor made progress.
    pub(super) fn idle(&self) -> Duration {
        match self.last_progress {
            Some(last_progress) if self.waiters == 0 => self.clock - last_progress,
            _ => Duration::ZERO,
        }
    }
}
