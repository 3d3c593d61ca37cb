//! The transport between ranks that are threads of one process. Tensors are shared, never copied.
//!
//! All waiting happens here, so a deadlock is seen the moment it forms: it is when no rank is working.
//! A rank that works without end is found by [`ThreadTransport::watch`].

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::transport::{Address, Envelope, Mailboxes, Transport};
use crate::error::{Error, Result};
use crate::lock::lock;

/// What a rank's own thread is doing.
#[derive(Default)]
enum Activity {
    #[default]
    Working,
    Waiting {
        address: Address,
        operation: Arc<str>,
    },
    Ended,
}

#[derive(Default)]
struct Rank {
    activity: Activity,
    /// How many of its threads wait, its own among them.
    waiters: usize,
    /// How many threads wait for it.
    awaited_by: usize,
    /// For how long it has neither waited nor made progress.
    idle: Duration,
}

struct State {
    mailboxes: Mailboxes,
    ranks: Vec<Rank>,
    first_failed: Option<usize>,
    /// Each rank's own thread. Other threads, such as those that save, wait only for each other.
    own_threads: HashSet<ThreadId>,
}

pub(crate) struct ThreadTransport {
    state: Mutex<State>,
    /// By rank.
    wakers: Vec<Condvar>,
    /// By rank: whether it has made progress since the last [`ThreadTransport::watch`].
    has_progressed: Vec<AtomicBool>,
}

impl ThreadTransport {
    pub(crate) fn new(ranks: usize) -> Arc<Self> {
        let state = State {
            mailboxes: Mailboxes::default(),
            ranks: (0..ranks).map(|_| Rank::default()).collect(),
            first_failed: None,
            own_threads: HashSet::new(),
        };
        Arc::new(Self {
            state: Mutex::new(state),
            wakers: (0..ranks).map(|_| Condvar::new()).collect(),
            has_progressed: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
        })
    }

    /// Notes that the calling thread is a rank's own.
    pub(crate) fn begin(&self) {
        lock(&self.state).own_threads.insert(thread::current().id());
    }

    /// Notes that `rank` will send no more. After a failure, every operation of every rank fails.
    pub(crate) fn end(&self, rank: usize, has_failed: bool) {
        let mut state = lock(&self.state);
        state.ranks[rank].activity = Activity::Ended;
        if has_failed {
            state.first_failed.get_or_insert(rank);
        }
        self.wake_all();
    }

    pub(crate) fn first_failed(&self) -> Option<usize> {
        lock(&self.state).first_failed
    }

    /// Notes that `elapsed` has passed. If a rank that others wait for has now been idle for longer
    /// than `deadline`, it counts as failed and is returned.
    pub(crate) fn watch(&self, elapsed: Duration, deadline: Duration) -> Option<usize> {
        let mut state = lock(&self.state);
        for (rank, has_progressed) in state.ranks.iter_mut().zip(&self.has_progressed) {
            let is_busy = has_progressed.swap(false, Relaxed) || rank.waiters > 0;
            rank.idle = if is_busy {
                Duration::ZERO
            } else {
                rank.idle + elapsed
            };
        }

        // After a failure the launch itself waits for every rank that has not ended.
        let has_failed = state.first_failed.is_some();
        let is_stuck = |rank: &Rank| {
            let is_awaited = rank.awaited_by > 0 || has_failed;
            is_awaited && rank.idle > deadline && !matches!(rank.activity, Activity::Ended)
        };
        let stuck = state.ranks.iter().position(is_stuck)?;
        state.first_failed.get_or_insert(stuck);
        self.wake_all();
        Some(stuck)
    }

    fn wake_all(&self) {
        for waker in &self.wakers {
            waker.notify_all();
        }
    }
}

impl Transport for ThreadTransport {
    fn send(&self, address: Address, envelope: Envelope) -> Result<()> {
        self.note_progress(address.from);
        let mut state = lock(&self.state);
        if let Some(rank) = state.first_failed {
            return Err(Error::PeerFailed(rank));
        }
        state.mailboxes.put(address, envelope);

        // A rank counts as working from the moment that its envelope is there, not from when it wakes.
        let receiver = &mut state.ranks[address.to];
        let mut must_wake = receiver.waiters > 0;
        if let Activity::Waiting {
            address: awaited, ..
        } = receiver.activity
        {
            if awaited == address {
                receiver.activity = Activity::Working;
            } else {
                must_wake = receiver.waiters > 1;
            }
        }
        drop(state);

        if must_wake {
            self.wakers[address.to].notify_all();
        }
        Ok(())
    }

    fn receive(&self, address: &Address, operation: &Arc<str>) -> Result<Envelope> {
        let Address { from, to, .. } = *address;
        let mut state = lock(&self.state);
        loop {
            self.note_progress(to);
            if let Some(rank) = state.first_failed {
                return Err(Error::PeerFailed(rank));
            }
            if let Some(envelope) = state.mailboxes.take(address) {
                return Ok(envelope);
            }

            if state.own_threads.contains(&thread::current().id()) {
                state.ranks[to].activity = Activity::Waiting {
                    address: *address,
                    operation: operation.clone(),
                };
                if let Some(deadlock) = state.deadlock() {
                    state.ranks[to].activity = Activity::Working;
                    return Err(deadlock);
                }
            } else if matches!(state.ranks[from].activity, Activity::Ended) {
                return Err(Error::Communication(format!(
                    "rank {from} ended before `{operation}`"
                )));
            }

            state.ranks[to].waiters += 1;
            state.ranks[from].awaited_by += 1;
            state = self.wakers[to]
                .wait(state)
                .unwrap_or_else(PoisonError::into_inner);
            state.ranks[to].waiters -= 1;
            state.ranks[from].awaited_by -= 1;
        }
    }

    fn shares_memory(&self) -> bool {
        true
    }

    fn note_progress(&self, rank: usize) {
        self.has_progressed[rank].store(true, Relaxed);
    }

    fn failed_rank(&self) -> Option<usize> {
        self.first_failed()
    }
}

impl State {
    /// An error that lists what each rank waits for, if none is working.
    fn deadlock(&self) -> Option<Error> {
        if self
            .ranks
            .iter()
            .any(|rank| matches!(rank.activity, Activity::Working))
        {
            return None;
        }
        let mut waits = Vec::new();
        for (index, rank) in self.ranks.iter().enumerate() {
            waits.push(match &rank.activity {
                Activity::Waiting { address, operation } => {
                    format!(
                        "rank {index} waits for rank {} at `{operation}`",
                        address.from
                    )
                }
                _ => format!("rank {index} has ended"),
            });
        }
        Some(Error::Communication(format!(
            "no rank can go on, so they must be making different calls: {}",
            waits.join("; ")
        )))
    }
}
