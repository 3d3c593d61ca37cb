//! Receives a stage's messages in an order that cannot deadlock, even if each send waits for its
//! receive.
//!
//! An NCCL send occupies its stream until the matching receive runs. Under 1F1B two neighbours both
//! send before they receive, and would wait for each other for ever. So all stages go through their
//! transfers in one global order: that in which a simulation of the schedule produces them. The
//! earliest unfinished transfer is then always the next thing that both of its stages do. A message
//! that is received before its turn waits here.

use std::collections::{HashMap, VecDeque};

use super::request::Request;
use super::route::{Route, Transfer};
use crate::comm::{Group, Message};
use crate::error::Result;
use crate::plan::Plan;
use crate::schedule::{Action, end_times};

/// A transfer's place in the global order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    /// When the simulation finishes the action that sends it.
    time: u64,
    /// The stage that sends it.
    sender: usize,
}

/// With a transport whose sends never wait, all three collections stay empty.
pub(super) struct Inbox<'a> {
    pipeline: &'a Group,
    /// When the simulation ends each action of every stage.
    end_times: HashMap<Action, f64>,
    /// The tags of the messages still to come, in the global order.
    expected: VecDeque<(Turn, u64)>,
    /// Messages that came before they were needed, by tag.
    early: HashMap<u64, Message>,
}

impl<'a> Inbox<'a> {
    pub(super) fn new(plan: &Plan, pipeline: &'a Group, request: &Request) -> Result<Self> {
        let mut inbox = Self {
            pipeline,
            end_times: HashMap::new(),
            expected: VecDeque::new(),
            early: HashMap::new(),
        };
        if plan.layout.pp == 1 || !pipeline.transport().needs_ordered_messages() {
            return Ok(inbox);
        }

        let actions_of = |stage| request.actions(&plan.layout, stage);
        let stages: Vec<_> = (0..plan.layout.pp).map(actions_of).collect();
        inbox.end_times = end_times(&stages, plan.stages.chunk_count(), |_| 1.0)?;
        for &action in &stages[plan.at.stage] {
            if let Some(incoming) = Route::of(plan, action).incoming {
                let turn = Turn {
                    time: inbox.end_times[&incoming.sent_by] as u64,
                    sender: incoming.stage,
                };
                inbox.expected.push_back((turn, incoming.tag));
            }
        }
        inbox.expected.make_contiguous().sort();
        Ok(inbox)
    }

    /// The message of `incoming`, after all that come before it.
    pub(super) fn receive(&mut self, incoming: Transfer) -> Result<Message> {
        loop {
            if let Some(message) = self.early.remove(&incoming.tag) {
                return Ok(message);
            }
            match self.expected.pop_front() {
                Some((turn, tag)) => self.receive_early(turn.sender, tag)?,
                None => return self.pipeline.receive(incoming.stage, incoming.tag),
            }
        }
    }

    /// Receives all messages whose turn comes before that of `outgoing`. Call it before sending.
    pub(super) fn catch_up_before(&mut self, outgoing: Transfer) -> Result<()> {
        let Some(&time) = self.end_times.get(&outgoing.sent_by) else {
            return Ok(());
        };
        let own_turn = Turn {
            time: time as u64,
            sender: self.pipeline.rank(),
        };
        while let Some((turn, tag)) = self.expected.pop_front_if(|(turn, _)| *turn < own_turn) {
            self.receive_early(turn.sender, tag)?;
        }
        Ok(())
    }

    fn receive_early(&mut self, sender: usize, tag: u64) -> Result<()> {
        let message = self.pipeline.receive(sender, tag)?;
        self.early.insert(tag, message);
        Ok(())
    }
}
