//! One thread's wait for other ranks: asking after them, and deciding when to give up and on whom.
//!
//! A rank that is waiting itself is never blamed. So the error names the rank at fault, and not the
//! neighbour that it holds up.

use std::time::Duration;

use super::frame::{Answer, CollectiveId, Frame, Wait};
use super::groups::COORDINATOR;
use super::progress::ProgressEngine;
use crate::comm::transport::Call;
use crate::error::{Error, Result};
use crate::process::Process;

/// A single rank is asked at least this often.
const LONGEST_BETWEEN_PINGS: Duration = Duration::from_secs(5);

/// What is waited for.
#[derive(Clone, Copy)]
pub(super) enum Awaited<'a> {
    Envelope { from: usize, operation: &'a str },
    Collective(&'a Call),
}

/// Times are those of the engine's clock.
pub(super) struct Waiter<'a> {
    pub awaited: Awaited<'a>,
    /// Numbers this process's waits.
    pub number: u64,
    /// Whether this is the rank's own thread. Others, such as the one that saves, are in no deadlock
    /// with the ranks' own.
    pub is_own_thread: bool,
    /// By rank, for messages.
    pub processes: &'a [Process],
    pub began: Duration,
    pub last_ping: Duration,
}

impl Waiter<'_> {
    /// Asks the other ranks for a sign of life if that is due, and fails if one is at fault.
    pub(super) fn check_on_others(&mut self, engine: &mut ProgressEngine) -> Result<()> {
        let now = engine.liveness.clock;
        let deadline = engine.liveness.deadline;
        let between_pings = match self.awaited {
            Awaited::Envelope { .. } => LONGEST_BETWEEN_PINGS.min(deadline / 8),
            // All members may be asking all others.
            Awaited::Collective(_) => deadline / 8,
        };
        if now - self.began <= between_pings {
            return Ok(());
        }

        let peers = self.peers(engine);
        if now - self.last_ping > between_pings {
            self.last_ping = now;
            for &peer in &peers {
                engine.tell(peer, &Frame::Ping(self.collective()));
            }
            if self.is_own_thread && now - self.began > deadline / 2 {
                self.probe_for_deadlock(engine, &peers);
            }
        }

        if self.is_own_thread
            && let Some(chain) = engine.liveness.deadlock.take()
        {
            return Err(describe_deadlock(&chain));
        }
        for peer in peers {
            let (heard, answer) = self.last_answer(engine, peer);
            if now - heard > deadline {
                return Err(self.blame(engine, peer, "not answered"));
            }
            // A rank that has joined a collective does its part without making any progress itself.
            let has_joined = answer.joined.is_some() && answer.joined == self.collective();
            if answer.idle > deadline && !has_joined {
                return Err(self.blame(engine, peer, "made no progress"));
            }
        }
        Ok(())
    }

    /// The ranks that this wait depends on.
    fn peers(&self, engine: &ProgressEngine) -> Vec<usize> {
        let call = match self.awaited {
            Awaited::Envelope { from, .. } => return vec![from],
            Awaited::Collective(call) => call,
        };
        let mut peers = call.group.members.clone();
        if !engine.groups.has_communicator(call.group.key) && !peers.contains(&COORDINATOR) {
            peers.push(COORDINATOR);
        }
        peers.retain(|&peer| peer != engine.rank);
        peers
    }

    fn collective(&self) -> Option<CollectiveId> {
        match self.awaited {
            Awaited::Envelope { .. } => None,
            Awaited::Collective(call) => Some((call.group.key, call.number)),
        }
    }

    fn operation(&self) -> &str {
        match self.awaited {
            Awaited::Envelope { operation, .. } => operation,
            Awaited::Collective(call) => &call.operation,
        }
    }

    /// When `peer` last answered during this wait, and what. The start of the wait counts as an answer.
    fn last_answer(&self, engine: &ProgressEngine, peer: usize) -> (Duration, Answer) {
        match engine.liveness.answers.get(&peer) {
            Some(&(heard, answer)) if heard > self.began => (heard, answer),
            _ => (self.began, Answer::default()),
        }
    }

    fn probe_for_deadlock(&self, engine: &mut ProgressEngine, peers: &[usize]) {
        let holds_up = |peer: &usize| match self.awaited {
            Awaited::Envelope { .. } => true,
            Awaited::Collective(call) => {
                let (_, answer) = self.last_answer(engine, *peer);
                answer.missing_from == self.collective() && call.group.members.contains(peer)
            }
        };
        let awaited = peers.iter().copied().find(holds_up);
        engine.liveness.own_wait = awaited.map(|awaited| Wait {
            rank: engine.rank,
            awaited,
            operation: self.operation().to_owned(),
            number: self.number,
        });
        engine.pass_on_probe(Vec::new());
    }

    fn blame(&self, engine: &ProgressEngine, peer: usize, problem: &str) -> Error {
        Error::Communication(format!(
            "rank {peer} ({}) has {problem} for {:.0?}, while rank {} waits for it at `{}`; look at its machine and \
             its log, or raise run.deadline_seconds",
            self.processes[peer],
            engine.liveness.deadline,
            engine.rank,
            self.operation()
        ))
    }
}

fn describe_deadlock(chain: &[Wait]) -> Error {
    let describe = |wait: &Wait| {
        format!(
            "rank {} waits for rank {} at `{}`",
            wait.rank, wait.awaited, wait.operation
        )
    };
    let waits: Vec<_> = chain.iter().map(describe).collect();
    Error::Communication(format!(
        "ranks cannot go on, so they must be making different calls: {}",
        waits.join("; ")
    ))
}
