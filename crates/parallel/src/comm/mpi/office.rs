//! One process's mailboxes, and what it knows and tells of who is waiting for whom.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use ashloom_core::host::{self, Values};
use burn::Tensor;
use serde::{Deserialize, Serialize};

use super::wire::{Contents, Shape, Wire};
use crate::comm::Message;
use crate::comm::post::{Address, Channel, Letter};
use crate::{Error, Result};

/// A longer header travels as a tensor, since receiving a front blocks until all of it has come.
const LONGEST_INLINE: usize = 512;

/// One link in a chain of ranks that wait for each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Link {
    pub rank: usize,
    pub awaited: usize,
    pub operation: String,
    /// Numbers the rank's waits.
    pub wait: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Front {
    /// If `long_header` is a length, the last tensor holds that many bytes.
    Letter {
        group: String,
        channel: Channel,
        operation: String,
        header: Vec<u8>,
        long_header: Option<usize>,
        shapes: Vec<Shape>,
    },
    /// Asks for a sign of life.
    Ping,
    /// For how long the sender has neither waited nor made progress.
    Pong(Duration),
    /// Passed on by each rank that is waiting itself. If it comes back, none of them can go on.
    Chase(Vec<Link>),
    Failed {
        rank: usize,
    },
}

pub(super) struct Office {
    wire: Wire,
    pub rank: usize,
    /// MPI's own number for each rank, and the reverse.
    to_mpi: Vec<usize>,
    from_mpi: Vec<usize>,
    letters: HashMap<Address, VecDeque<Letter>>,
    /// Time for which this process has run. A job that is suspended as a whole does not miss its deadlines.
    pub clock: Duration,
    last_poll: Instant,
    pub deadline: Duration,
    /// When this rank last did something, or `None` while it does work that reports no progress.
    pub progressed: Option<Duration>,
    /// Threads that wait for a letter.
    pub waiters: usize,
    /// What the rank's own thread waits for.
    pub own_wait: Option<Link>,
    /// By rank: when it last answered, and what.
    pub answers: HashMap<usize, (Duration, Duration)>,
    pub deadlock: Option<Vec<Link>>,
    pub failed: Option<usize>,
    /// Whether MPI may no longer be called.
    pub is_closed: bool,
}

impl Office {
    /// `to_mpi` lists MPI's ranks in the order of ours.
    pub(super) fn new(mpi_rank: usize, to_mpi: Vec<usize>, deadline: Duration) -> Self {
        let mut from_mpi = vec![0; to_mpi.len()];
        to_mpi
            .iter()
            .enumerate()
            .for_each(|(rank, &mpi_rank)| from_mpi[mpi_rank] = rank);
        Self {
            wire: Wire::default(),
            rank: from_mpi[mpi_rank],
            to_mpi,
            from_mpi,
            letters: HashMap::new(),
            clock: Duration::ZERO,
            last_poll: Instant::now(),
            deadline,
            progressed: None,
            waiters: 0,
            own_wait: None,
            answers: HashMap::new(),
            deadlock: None,
            failed: None,
            is_closed: false,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.failed {
            Some(rank) => Err(Error::PeerFailed(rank)),
            None if self.is_closed => Err(Error::Misuse("the job has ended".into())),
            None => Ok(()),
        }
    }

    pub(super) fn note_progress(&mut self) {
        self.progressed = self.progressed.map(|_| self.clock);
    }

    pub(super) fn send(&mut self, address: Address, Letter { operation, message }: Letter) {
        if address.to == self.rank {
            return self
                .letters
                .entry(address)
                .or_default()
                .push_back(Letter { operation, message });
        }
        let Message {
            mut header,
            mut tensors,
        } = message;
        let long_header = (header.len() > LONGEST_INLINE).then_some(header.len());
        if long_header.is_some() {
            let mut words = vec![0f32; header.len().div_ceil(4)];
            bytemuck::cast_slice_mut(&mut words)[..header.len()]
                .copy_from_slice(&std::mem::take(&mut header));
            tensors.push(host::flat(words));
        }
        let contents: Vec<_> = tensors.into_iter().map(Contents::of).collect();
        let (group, operation, shapes) = (
            address.group.to_string(),
            operation.to_string(),
            contents.iter().map(Contents::shape).collect(),
        );
        self.send_front(
            address.to,
            &Front::Letter {
                group,
                channel: address.channel,
                operation,
                header,
                long_header,
                shapes,
            },
            contents,
        );
    }

    pub(super) fn tell(&mut self, to: usize, front: &Front) {
        self.send_front(to, front, Vec::new());
    }

    fn send_front(&mut self, to: usize, front: &Front, contents: Vec<Contents>) {
        if !self.is_closed {
            self.wire.send(
                self.to_mpi[to],
                serde_json::to_vec(front).unwrap_or_default(),
                contents,
            );
        }
    }

    /// Tells all ranks that this one has failed, unless it knows of another that did so first.
    pub(super) fn fail(&mut self) {
        if self.failed.is_none() {
            let rank = *self.failed.insert(self.rank);
            (0..self.to_mpi.len())
                .filter(|&to| to != rank)
                .for_each(|to| self.tell(to, &Front::Failed { rank }));
        }
    }

    pub(super) fn take(&mut self, address: &Address) -> Option<Letter> {
        let queue = self.letters.get_mut(address)?;
        let letter = queue.pop_front();
        if queue.is_empty() {
            self.letters.remove(address);
        }
        letter
    }

    pub(super) fn is_idle(&self) -> bool {
        self.wire.is_idle()
    }

    pub(super) fn poll(&mut self) {
        let now = Instant::now();
        self.clock +=
            (now - std::mem::replace(&mut self.last_poll, now)).min(Duration::from_millis(250));
        if self.is_closed {
            return;
        }
        let shapes = |front: &[u8]| match serde_json::from_slice(front) {
            Ok(Front::Letter { shapes, .. }) => shapes,
            _ => Vec::new(),
        };
        for (from, front, tensors) in self.wire.poll(shapes) {
            // Only another program could send something else, and a rank that it fails is as good as failed.
            let from = self.from_mpi[from];
            self.receive(
                from,
                serde_json::from_slice(&front).unwrap_or(Front::Failed { rank: from }),
                tensors,
            );
        }
    }

    fn receive(&mut self, from: usize, front: Front, mut tensors: Vec<Tensor<1>>) {
        match front {
            Front::Letter {
                group,
                channel,
                operation,
                mut header,
                long_header,
                ..
            } => {
                if let Some((len, words)) =
                    long_header.and_then(|len| Some((len, Values::of(tensors.pop()?))))
                {
                    header = bytemuck::cast_slice(&words)[..len].to_vec();
                }
                let address = Address {
                    group: group.into(),
                    from,
                    to: self.rank,
                    channel,
                };
                let letter = Letter {
                    operation: operation.into(),
                    message: Message { header, tensors },
                };
                self.letters.entry(address).or_default().push_back(letter);
            }
            Front::Ping => {
                let idle = self
                    .progressed
                    .filter(|_| self.waiters == 0)
                    .map_or(Duration::ZERO, |last| self.clock - last);
                self.tell(from, &Front::Pong(idle));
            }
            Front::Pong(idle) => drop(self.answers.insert(from, (self.clock, idle))),
            Front::Chase(chain) => self.chase(chain),
            // Where several fail at once, all come to name the lowest.
            Front::Failed { rank } => {
                self.failed = Some(self.failed.map_or(rank, |known| known.min(rank)))
            }
        }
    }

    /// `own_wait` is set only once a wait has lasted long, and a rank's messages arrive in order. So a chain that comes
    /// back to the same wait shows that no letter was under way along it.
    pub(super) fn chase(&mut self, mut chain: Vec<Link>) {
        let Some(own) = self
            .own_wait
            .clone()
            .filter(|own| !self.wire.is_receiving_from(self.to_mpi[own.awaited]))
        else {
            return;
        };
        if chain.first() == Some(&own) {
            self.deadlock = Some(chain);
        } else if chain.iter().all(|link| link.rank != self.rank) {
            let awaited = own.awaited;
            chain.push(own);
            self.tell(awaited, &Front::Chase(chain));
        }
    }
}
