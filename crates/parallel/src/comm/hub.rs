//! The mailboxes of ranks that are threads. Since all waiting happens here, a deadlock is seen the moment it forms.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use super::post::{Address, Letter, Post};
use crate::{Error, Result};

enum Activity {
    Working,
    Waiting(Address, Arc<str>),
    Ended,
}

struct State {
    letters: HashMap<Address, VecDeque<Letter>>,
    ranks: Vec<Activity>,
    first_failed: Option<usize>,
    /// Each rank's own thread. Others, such as a background save's, wait for each other and not for these.
    own_threads: HashSet<ThreadId>,
    background_waits: usize,
}

pub(crate) struct Hub {
    state: Mutex<State>,
    wakers: Vec<Condvar>,
}

impl Hub {
    pub(crate) fn new(ranks: usize) -> Arc<Self> {
        let state = State {
            letters: HashMap::new(),
            ranks: (0..ranks).map(|_| Activity::Working).collect(),
            first_failed: None,
            own_threads: HashSet::new(),
            background_waits: 0,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            wakers: (0..ranks).map(|_| Condvar::new()).collect(),
        })
    }

    /// Notes that the calling thread is a rank's own.
    pub(crate) fn begin(&self) {
        self.lock().own_threads.insert(thread::current().id());
    }

    /// Notes that `rank` will send no more. After a failure, every operation of every rank fails.
    pub(crate) fn end(&self, rank: usize, failed: bool) {
        let mut state = self.lock();
        state.ranks[rank] = Activity::Ended;
        if failed {
            state.first_failed.get_or_insert(rank);
        }
        self.wakers.iter().for_each(Condvar::notify_all);
    }

    pub(crate) fn first_failed(&self) -> Option<usize> {
        self.lock().first_failed
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Post for Hub {
    fn send(&self, address: Address, letter: Letter) -> Result<()> {
        let (mut state, to) = (self.lock(), address.to);
        if let Some(rank) = state.first_failed {
            return Err(Error::PeerFailed(rank));
        }
        let is_awaited =
            matches!(&state.ranks[to], Activity::Waiting(awaited, _) if *awaited == address);
        state.letters.entry(address).or_default().push_back(letter);
        if is_awaited {
            state.ranks[to] = Activity::Working;
        }
        let wakes = is_awaited || state.background_waits > 0;
        drop(state);
        if wakes {
            self.wakers[to].notify_all();
        }
        Ok(())
    }

    fn collect(&self, address: &Address, operation: &Arc<str>) -> Result<Letter> {
        let mut state = self.lock();
        loop {
            if let Some(rank) = state.first_failed {
                return Err(Error::PeerFailed(rank));
            }
            if let Some(letter) = state.take(address) {
                return Ok(letter);
            }
            let in_background = !state.own_threads.contains(&thread::current().id());
            if !in_background {
                state.ranks[address.to] = Activity::Waiting(address.clone(), operation.clone());
            }
            let sender_has_ended = matches!(state.ranks[address.from], Activity::Ended);
            if let Some(error) = state.deadlock().filter(|_| !in_background) {
                state.ranks[address.to] = Activity::Working;
                return Err(error);
            } else if in_background && sender_has_ended {
                return Err(Error::Communication(format!(
                    "rank {} ended before `{operation}`",
                    address.from
                )));
            }
            state.background_waits += usize::from(in_background);
            state = self.wakers[address.to]
                .wait(state)
                .unwrap_or_else(PoisonError::into_inner);
            state.background_waits -= usize::from(in_background);
        }
    }

    fn shares_memory(&self) -> bool {
        true
    }

    fn failed_rank(&self) -> Option<usize> {
        self.first_failed()
    }
}

impl State {
    fn take(&mut self, address: &Address) -> Option<Letter> {
        let queue = self.letters.get_mut(address)?;
        let letter = queue.pop_front();
        if queue.is_empty() {
            self.letters.remove(address);
        }
        letter
    }

    fn deadlock(&self) -> Option<Error> {
        if self
            .ranks
            .iter()
            .any(|activity| matches!(activity, Activity::Working))
        {
            return None;
        }
        let describe = |(rank, activity): (usize, &Activity)| match activity {
            Activity::Waiting(address, operation) => {
                format!(
                    "rank {rank} waits for rank {} at `{operation}`",
                    address.from
                )
            }
            _ => format!("rank {rank} has ended"),
        };
        let all: Vec<_> = self.ranks.iter().enumerate().map(describe).collect();
        Some(Error::Communication(format!(
            "no rank can go on, so they must be making different calls: {}",
            all.join("; ")
        )))
    }
}
