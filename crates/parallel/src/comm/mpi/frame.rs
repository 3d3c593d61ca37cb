//! What one process tells another outside MPI's collectives. A frame travels as a little JSON.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::contents::Element;
use crate::comm::transport::{GroupKey, Lane};

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    /// An envelope, whose tensors follow the frame.
    Envelope(EnvelopeFrame),
    /// To the coordinator: the sender needs the communicator of a group with `size` members.
    NeedCommunicator {
        group: GroupKey,
        size: usize,
    },
    /// From the coordinator: all members are about to make the communicator.
    MakeCommunicator {
        group: GroupKey,
    },
    /// Asks for a sign of life, and perhaps whether the receiver has joined a collective.
    Ping(Option<CollectiveId>),
    Pong(Answer),
    /// Passed on by each rank that is waiting itself. If it comes back, none of them can go on.
    Probe(Vec<Wait>),
    Failed {
        rank: usize,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct EnvelopeFrame {
    pub group: GroupKey,
    pub lane: Lane,
    pub operation: String,
    pub header: Vec<u8>,
    /// If this is a length, the header is instead that many bytes of the last tensor.
    pub long_header: Option<usize>,
    /// The type and length of each tensor.
    pub tensors: Vec<(Element, usize)>,
}

/// A group, and the number of a call in it.
pub(super) type CollectiveId = (GroupKey, u64);

/// The answer to a ping.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Answer {
    /// For how long the sender has neither waited nor made progress.
    pub idle: Duration,
    /// The collective that was asked about, if the sender has joined it.
    pub joined: Option<CollectiveId>,
    /// The same, if it has not.
    pub missing_from: Option<CollectiveId>,
}

/// One link in a chain of ranks that wait for each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Wait {
    pub rank: usize,
    pub awaited: usize,
    pub operation: String,
    /// Numbers the rank's waits.
    pub number: u64,
}
