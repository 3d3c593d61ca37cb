//! The progress engine: all that one process has under way in MPI, moved on by polling.

use std::mem;
use std::time::Duration;

use super::contents::{Contents, Element};
use super::flight::Flight;
use super::frame::{Answer, CollectiveId, EnvelopeFrame, Frame, Wait};
use super::groups::{COORDINATOR, Groups, Landing};
use super::liveness::Liveness;
use super::watchdog::Watchdog;
use super::wire::Wire;
use crate::comm::communicator::Message;
use crate::comm::transport::{Address, Call, Envelope, GroupKey, Mailboxes};
use crate::error::{Error, Result};

/// A longer header travels as a tensor, since receiving a frame blocks until all of it has come.
const LONGEST_INLINE_HEADER: usize = 512;

pub(super) struct ProgressEngine {
    pub rank: usize,
    /// MPI's own number for each rank, and the reverse.
    to_mpi: Vec<usize>,
    from_mpi: Vec<usize>,
    wire: Wire,
    pub groups: Groups,
    pub mailboxes: Mailboxes,
    pub liveness: Liveness,
    /// The lowest rank that is known to have failed.
    pub failed: Option<usize>,
    /// Whether MPI may no longer be called.
    pub is_closed: bool,
}

impl ProgressEngine {
    /// `to_mpi` lists MPI's ranks in the order of ours.
    pub(super) fn new(mpi_rank: usize, to_mpi: Vec<usize>, deadline: Duration) -> Self {
        let mut from_mpi = vec![0; to_mpi.len()];
        for (rank, &its_mpi_rank) in to_mpi.iter().enumerate() {
            from_mpi[its_mpi_rank] = rank;
        }
        Self {
            rank: from_mpi[mpi_rank],
            to_mpi,
            from_mpi,
            wire: Wire::default(),
            groups: Groups::default(),
            mailboxes: Mailboxes::default(),
            liveness: Liveness::new(deadline),
            failed: None,
            is_closed: false,
        }
    }

    /// Fails if the job cannot go on.
    pub(super) fn check(&self) -> Result<()> {
        match self.failed {
            Some(rank) => Err(Error::PeerFailed(rank)),
            None if self.is_closed => Err(Error::Misuse("the job has ended".into())),
            None => Ok(()),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.wire.is_idle() && self.groups.is_idle()
    }

    /// Whether data is on its way, which moves the faster the more often it is polled.
    pub(super) fn is_moving(&self) -> bool {
        !self.wire.is_idle() || self.groups.is_moving()
    }

    pub(super) fn send(&mut self, address: Address, envelope: Envelope) {
        if address.to == self.rank {
            self.mailboxes.put(address, envelope);
            return;
        }
        let Message {
            mut header,
            tensors,
        } = envelope.message;
        let mut contents: Vec<_> = tensors.into_iter().map(Contents::of).collect();

        let long_header = (header.len() > LONGEST_INLINE_HEADER).then_some(header.len());
        if let Some(len) = long_header {
            let mut words = Contents::zeros(Element::F32, len.div_ceil(size_of::<f32>()));
            words.bytes_mut()[..len].copy_from_slice(&mem::take(&mut header));
            contents.push(words);
        }

        let frame = Frame::Envelope(EnvelopeFrame {
            group: address.group,
            lane: address.lane,
            operation: envelope.operation.to_string(),
            header,
            long_header,
            tensors: contents
                .iter()
                .map(|tensor| (tensor.element(), tensor.len()))
                .collect(),
        });
        self.wire.send(self.to_mpi[address.to], &frame, contents);
    }

    /// Queues a collective, which will be put into `landing` when it has ended.
    pub(super) fn start(&mut self, call: &Call, flight: Flight, landing: Landing) {
        let needs_communicator = self.groups.enqueue(call, flight, landing);
        if needs_communicator {
            let frame = Frame::NeedCommunicator {
                group: call.group.key,
                size: call.group.size(),
            };
            self.tell(COORDINATOR, &frame);
        }
        self.groups.poll();
    }

    /// Sends a frame that no tensors follow.
    pub(super) fn tell(&mut self, to: usize, frame: &Frame) {
        if !self.is_closed {
            self.wire.send(self.to_mpi[to], frame, Vec::new());
        }
    }

    /// Tells all ranks that this one has failed, unless it knows of another that did so first.
    pub(super) fn fail(&mut self) {
        if self.failed.is_some() {
            return;
        }
        let rank = self.rank;
        self.failed = Some(rank);
        for to in (0..self.to_mpi.len()).filter(|&to| to != rank) {
            self.tell(to, &Frame::Failed { rank });
        }
    }

    /// Moves all transfers on, and acts on the frames that have arrived.
    pub(super) fn poll(&mut self) {
        self.liveness.tick();
        if self.is_closed {
            return;
        }
        for parcel in self.wire.poll() {
            let from = self.from_mpi[parcel.from];
            // A rank that sends something other than a frame is as good as failed.
            let frame = parcel.frame.unwrap_or(Frame::Failed { rank: from });
            self.handle(from, frame, parcel.contents);
        }
        self.groups.poll();
    }

    fn handle(&mut self, from: usize, frame: Frame, contents: Vec<Contents>) {
        match frame {
            Frame::Envelope(frame) => self.deliver(from, frame, contents),
            Frame::NeedCommunicator { group, size } => {
                for member in self.groups.note_need(group, size, from).unwrap_or_default() {
                    self.tell(member, &Frame::MakeCommunicator { group });
                }
            }
            Frame::MakeCommunicator { group } => self.make_communicator(group),
            Frame::Ping(collective) => self.answer_ping(from, collective),
            Frame::Pong(answer) => {
                self.liveness
                    .answers
                    .insert(from, (self.liveness.clock, answer));
            }
            Frame::Probe(chain) => self.pass_on_probe(chain),
            // Where several fail at once, all come to name the lowest.
            Frame::Failed { rank } => self.failed = Some(rank.min(self.failed.unwrap_or(rank))),
        }
    }

    fn deliver(&mut self, from: usize, frame: EnvelopeFrame, mut contents: Vec<Contents>) {
        let mut header = frame.header;
        if let Some(len) = frame.long_header
            && let Some(words) = contents.pop()
        {
            header = words.bytes()[..len].to_vec();
        }
        let message = Message::new(
            header,
            contents.into_iter().map(Contents::into_tensor).collect(),
        );
        let address = Address {
            group: frame.group,
            from,
            to: self.rank,
            lane: frame.lane,
        };
        self.mailboxes.put(
            address,
            Envelope {
                operation: frame.operation.into(),
                message,
            },
        );
    }

    fn make_communicator(&mut self, group: GroupKey) {
        // All members were alive a moment ago, and their engines do this without their ranks' help.
        let message =
            "error: a process stopped while MPI made a communicator; look for a node that has hung";
        let _watchdog = Watchdog::new(self.liveness.deadline, message, 1);
        self.groups.create(group, &self.to_mpi);
    }

    fn answer_ping(&mut self, from: usize, collective: Option<CollectiveId>) {
        let has_joined = |&(group, number): &CollectiveId| self.groups.has_joined(group, number);
        let joined = collective.filter(has_joined);
        let missing_from = collective.filter(|_| joined.is_none());
        let answer = Answer {
            idle: self.liveness.idle(),
            joined,
            missing_from,
        };
        self.tell(from, &Frame::Pong(answer));
    }

    /// Looks for a deadlock by following who waits for whom, from `chain` on.
    ///
    /// `own_wait` is set only once a wait has lasted long, and a rank's frames arrive in order. So a
    /// chain that comes back to the same wait shows that no envelope was under way along it.
    pub(super) fn pass_on_probe(&mut self, mut chain: Vec<Wait>) {
        let Some(own) = self.liveness.own_wait.clone() else {
            return;
        };
        if self.wire.is_receiving_from(self.to_mpi[own.awaited]) {
            return;
        }

        if chain.first() == Some(&own) {
            self.liveness.deadlock = Some(chain);
        } else if chain.iter().all(|wait| wait.rank != self.rank) {
            let awaited = own.awaited;
            chain.push(own);
            self.tell(awaited, &Frame::Probe(chain));
        }
    }
}
