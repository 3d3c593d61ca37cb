//! The transport between the processes of `mpirun` or `srun`.
//!
//! It uses MPI's messages and not its collectives, which cannot name a rank that is missing or at another operation,
//! and add in an order of their own.

mod office;
mod session;
mod wire;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use office::{Front, Link, Office};
pub(crate) use session::{Session, abort};

use super::post::{Address, Letter, Post};
use crate::{Error, Result};

/// A wait polls without pause for this long, and then sleeps between polls.
const EAGER: Duration = Duration::from_millis(20);

pub(crate) struct MpiPost {
    office: Mutex<Office>,
    /// Each rank's host and process id, for messages.
    places: Vec<String>,
    /// The thread that does the rank's own work. Others, such as a background save's, are in no deadlock with it.
    own_thread: Mutex<ThreadId>,
    waits: AtomicU64,
}

impl MpiPost {
    fn lock(&self) -> MutexGuard<'_, Office> {
        self.office.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn own_thread(&self) -> MutexGuard<'_, ThreadId> {
        self.own_thread
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the calling thread the rank's own. With `reports_progress`, a rank that goes quiet is taken to hang.
    pub(crate) fn begin(&self, reports_progress: bool) {
        *self.own_thread() = thread::current().id();
        let mut office = self.lock();
        office.progressed = reports_progress.then_some(office.clock);
    }

    pub(crate) fn set_deadline(&self, deadline: Duration) {
        self.lock().deadline = deadline;
    }

    pub(crate) fn fail(&self) {
        self.lock().fail();
    }

    /// The lowest rank that is known to have failed.
    pub(crate) fn failed(&self) -> Option<usize> {
        self.lock().failed
    }

    /// Moves transfers on and answers other ranks while this one computes.
    fn serve(&self) {
        loop {
            let mut office = self.lock();
            office.poll();
            if office.is_closed {
                return;
            }
            let pause = Duration::from_micros(if office.is_idle() || office.waiters > 0 {
                5000
            } else {
                1000
            });
            drop(office);
            thread::sleep(pause);
        }
    }

    fn wait(&self, address: &Address, link: &Link, is_own: bool) -> Result<Letter> {
        let (started, began, from) = (Instant::now(), self.lock().clock, address.from);
        let mut asked = began;
        loop {
            let mut office = self.lock();
            office.poll();
            if let Some(letter) = office.take(address) {
                return Ok(letter);
            }
            office.check()?;
            let (now, deadline) = (office.clock, office.deadline);
            if now - asked > (deadline / 8).min(Duration::from_secs(5)) {
                asked = now;
                office.tell(from, &Front::Ping);
                if is_own && now - began > deadline / 2 {
                    office.own_wait = Some(link.clone());
                    office.chase(Vec::new());
                }
            }
            let (heard, idle) = office
                .answers
                .get(&from)
                .copied()
                .filter(|answer| answer.0 > began)
                .unwrap_or((began, Duration::ZERO));
            let blame = |problem: &str| {
                Error::Communication(format!(
                    "rank {from} ({}) has {problem} for {:.0?}, while rank {} waits for it at `{}`; look at its machine and \
                     its log, or raise run.deadline_seconds",
                    self.places[from], deadline, link.rank, link.operation
                ))
            };
            if let Some(chain) = office.deadlock.take_if(|_| is_own) {
                let describe = |link: &Link| {
                    format!(
                        "rank {} waits for rank {} at `{}`",
                        link.rank, link.awaited, link.operation
                    )
                };
                let all: Vec<_> = chain.iter().map(describe).collect();
                return Err(Error::Communication(format!(
                    "ranks cannot go on, so they must be making different calls: {}",
                    all.join("; ")
                )));
            } else if now - heard > deadline {
                return Err(blame("not answered"));
            } else if idle > deadline {
                return Err(blame("made no progress"));
            }
            let is_moving = !office.is_idle() && now - began < deadline / 8;
            drop(office);
            if is_own && (is_moving || started.elapsed() < EAGER) {
                thread::yield_now();
            } else {
                thread::sleep(
                    (started.elapsed() / 200)
                        .clamp(Duration::from_micros(100), Duration::from_millis(2)),
                );
            }
        }
    }
}

impl Post for MpiPost {
    fn send(&self, address: Address, letter: Letter) -> Result<()> {
        let mut office = self.lock();
        office.check()?;
        office.note_progress();
        office.send(address, letter);
        Ok(())
    }

    fn collect(&self, address: &Address, operation: &Arc<str>) -> Result<Letter> {
        let is_own = *self.own_thread() == thread::current().id();
        let (operation, wait) = (operation.to_string(), self.waits.fetch_add(1, Relaxed));
        self.lock().waiters += 1;
        let letter = self.wait(
            address,
            &Link {
                rank: address.to,
                awaited: address.from,
                operation,
                wait,
            },
            is_own,
        );
        let mut office = self.lock();
        office.waiters -= 1;
        office.note_progress();
        if is_own {
            (office.own_wait, office.deadlock) = (None, None);
        }
        letter
    }

    fn shares_memory(&self) -> bool {
        false
    }

    fn note_progress(&self) {
        self.lock().note_progress();
    }
}
