//! One rank's end of a group: envelopes to and from the other members, by their number in the group.

use std::sync::Arc;

use crate::comm::communicator::Message;
use crate::comm::transport::{Address, Envelope, Lane, Membership, Transport};
use crate::error::{Error, Result};

/// In a larger group, small values are relayed in doubling rounds instead of sent by all to all.
pub(super) const MOST_DIRECT: usize = 16;

/// Each member's part of a relayed message starts with its number of header bytes.
const LENGTH_BYTES: usize = size_of::<usize>();

pub(super) struct Endpoint {
    pub transport: Arc<dyn Transport>,
    pub group: Arc<Membership>,
}

impl Endpoint {
    pub(super) fn global_rank_of(&self, rank: usize) -> Result<usize> {
        let member = self.group.members.get(rank).copied();
        member.ok_or_else(|| {
            Error::Misuse(format!(
                "the group `{}` has no rank {rank}",
                self.group.name
            ))
        })
    }

    pub(super) fn send(
        &self,
        to: usize,
        lane: Lane,
        operation: &Arc<str>,
        message: Message,
    ) -> Result<()> {
        let address = self.address(self.group.rank, to, lane)?;
        self.transport.send(
            address,
            Envelope {
                operation: operation.clone(),
                message,
            },
        )
    }

    pub(super) fn receive(&self, from: usize, lane: Lane, operation: &Arc<str>) -> Result<Message> {
        let address = self.address(from, self.group.rank, lane)?;
        let envelope = self.transport.receive(&address, operation)?;
        envelope.check(&address, operation)?;
        Ok(envelope.message)
    }

    /// Sends each member, this one too, the message that `message_for` makes for it.
    pub(super) fn send_to_all(
        &self,
        lane: Lane,
        operation: &Arc<str>,
        message_for: impl Fn(usize) -> Message,
    ) -> Result<()> {
        let size = self.group.size();
        // Each rank starts with its successor, so that not all send to the same one at once.
        for step in 1..=size {
            let to = (self.group.rank + step) % size;
            self.send(to, lane, operation, message_for(to))?;
        }
        Ok(())
    }

    /// One message from each member, in rank order.
    pub(super) fn receive_from_all(
        &self,
        lane: Lane,
        operation: &Arc<str>,
    ) -> Result<Vec<Message>> {
        (0..self.group.size())
            .map(|from| self.receive(from, lane, operation))
            .collect()
    }

    /// Every member's message, in rank order, by Bruck's all-gather: after round `r` a rank has the
    /// messages of the `2^(r+1)` ranks from itself on. All messages must have equally many tensors.
    ///
    /// Two relays of one collective `number` may follow each other, since envelopes keep their order.
    pub(super) fn relay(
        &self,
        number: u64,
        operation: &Arc<str>,
        own: Message,
    ) -> Result<Vec<Message>> {
        let rank = self.group.rank;
        let size = self.group.size();
        let tensors_each = own.tensors.len();

        let mut known = vec![own];
        for round in 0..size.next_power_of_two().ilog2() as u8 {
            let distance = 1 << round;
            let lane = Lane::Collective { number, round };
            let needed = known.len().min(size - distance);
            self.send(
                (rank + size - distance) % size,
                lane,
                operation,
                merge(&known[..needed]),
            )?;
            let merged = self.receive((rank + distance) % size, lane, operation)?;
            known.extend(split(merged, tensors_each));
        }
        known.rotate_right(rank);
        Ok(known)
    }

    fn address(&self, from: usize, to: usize, lane: Lane) -> Result<Address> {
        Ok(Address {
            group: self.group.key,
            from: self.global_rank_of(from)?,
            to: self.global_rank_of(to)?,
            lane,
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.transport.release(self.group.key);
    }
}

fn merge(messages: &[Message]) -> Message {
    let mut merged = Message::default();
    for message in messages {
        merged.header.extend(message.header.len().to_le_bytes());
        merged.header.extend(&message.header);
        merged.tensors.extend_from_slice(&message.tensors);
    }
    merged
}

fn split(merged: Message, tensors_each: usize) -> Vec<Message> {
    let mut tensors = merged.tensors.into_iter();
    let mut rest = merged.header.as_slice();
    let mut messages = Vec::new();
    while let Some((len, after_len)) = rest.split_first_chunk::<LENGTH_BYTES>() {
        let (header, after_header) = after_len.split_at(usize::from_le_bytes(*len));
        messages.push(Message::new(
            header.to_vec(),
            tensors.by_ref().take(tensors_each).collect(),
        ));
        rest = after_header;
    }
    messages
}
