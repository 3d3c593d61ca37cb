//! Receives a stage's messages in an order that cannot deadlock, even if each send waits for its receive.
//!
//! An NCCL send occupies its stream until the matching receive runs. Under 1F1B two neighbours both send before they
//! receive, and would wait for each other for ever. So all stages go through their transfers in one global order: that
//! in which a simulation of the schedule produces them. The earliest unfinished transfer is then always the next thing
//! that both of its stages do. A message that is received before its turn waits here.

use std::collections::{HashMap, VecDeque};

use crate::Result;
use crate::comm::{Group, Message};

/// A transfer's place in the global order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    /// When the simulation finishes the action that sends it.
    pub time: u64,
    /// The stage that sends it.
    pub sender: usize,
}

pub(super) struct Inbox<'a> {
    pipeline: &'a Group,
    /// The tags of the messages still to come, in the global order. Empty for a transport whose sends never wait.
    expected: VecDeque<(Turn, u64)>,
    /// By tag.
    early: HashMap<u64, Message>,
}

impl<'a> Inbox<'a> {
    pub(super) fn new(pipeline: &'a Group, mut expected: Vec<(Turn, u64)>) -> Self {
        expected.sort();
        Self {
            pipeline,
            expected: expected.into(),
            early: HashMap::new(),
        }
    }

    /// The message with `tag`, after all that come before it.
    pub(super) fn receive(&mut self, sender: usize, tag: u64) -> Result<Message> {
        loop {
            if let Some(message) = self.early.remove(&tag) {
                return Ok(message);
            }
            let Some((turn, next_tag)) = self.expected.pop_front() else {
                return self.pipeline.receive(sender, tag);
            };
            self.early
                .insert(next_tag, self.pipeline.receive(turn.sender, next_tag)?);
        }
    }

    /// Receives all messages that come before `turn`. Call it before sending the message of that turn.
    pub(super) fn catch_up_to(&mut self, turn: Turn) -> Result<()> {
        while let Some((earlier, tag)) = self.expected.pop_front_if(|(next, _)| *next < turn) {
            self.early
                .insert(tag, self.pipeline.receive(earlier.sender, tag)?);
        }
        Ok(())
    }
}
