//! The interface between the engine and whatever carries its tensors. Users may implement it.

use std::sync::Arc;

use ashloom_core::host;
use burn::Tensor;
use burn::tensor::{DType, Device};

use crate::error::{Error, Result};

/// The tag of the messages that carry the default [`Communicator::all_to_all`].
const ALL_TO_ALL_TAG: u64 = 1 << 62;

/// An operation that all ranks of a group call together, on a bucket of flat tensors.
///
/// A tensor's shares are nearly equal ranges in rank order, the first `len % ranks` of them one value
/// longer. Sums must give every rank the same bits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the sum.
    AllReduce,
    /// Every rank gets its share of the sum.
    ReduceScatter,
    /// Every rank gives its share and gets the whole tensors, which have these lengths.
    AllGather(Vec<usize>),
}

impl Collective {
    /// Its name in messages and traces.
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllGather(_) => "all-gather",
        }
    }

    /// The whole length of each of `tensors`, of which an all-gather is given only shares.
    pub(super) fn whole_lens(&self, tensors: &[Tensor<1>]) -> Vec<usize> {
        match self {
            Self::AllGather(lens) => lens.clone(),
            _ => tensors.iter().map(|tensor| tensor.dims()[0]).collect(),
        }
    }
}

/// A collective under way. All ranks must finish a group's collectives in the same order, since
/// finishing one may wait for the others to do so.
pub trait Pending: Send {
    /// Waits until the other ranks have joined. A trace shows this as waiting.
    fn wait(&mut self) -> Result<()>;
    /// Completes the operation, waiting first if need be.
    fn finish(self: Box<Self>) -> Result<Vec<Tensor<1>>>;
}

/// What one rank sends another.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Message {
    /// A small description.
    pub header: Vec<u8>,
    /// Flat tensors.
    pub tensors: Vec<Tensor<1>>,
}

impl Message {
    /// A message of these parts.
    pub fn new(header: Vec<u8>, tensors: Vec<Tensor<1>>) -> Self {
        Self { header, tensors }
    }
}

/// A transport, as seen by one rank of one group: what PyTorch calls a process group. No method may
/// wait for a rank that has failed or ended.
///
/// Different groups may be used from different threads at once: a background save has a group of its
/// own.
#[doc(alias = "ProcessGroup")]
pub trait Communicator: Send + Sync {
    /// This rank's number in the group.
    fn rank(&self) -> usize;
    /// The number of ranks in the group.
    fn size(&self) -> usize;
    /// A new group of `members`, this rank among them. They alone call this, all with the same arguments.
    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>>;
    /// Starts a collective without waiting for the other ranks.
    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>>;
    /// Sends without waiting for the receiver. Messages with one tag arrive in order.
    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()>;
    /// Waits for a message.
    fn receive(&self, from: usize, tag: u64) -> Result<Message>;
    /// Gives every rank every rank's few bytes. All must name the same `operation`.
    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Sends `pieces[peer]` to each rank `peer`, and returns the piece that each rank sent to this
    /// one, in rank order. All ranks of the group must call this together.
    ///
    /// The pieces are `f32`, and any of them may be empty. `receive_lens[peer]` is the length of the
    /// piece that `peer` sends here. The pieces come from `device` and the results go to it, except
    /// that an empty tensor is always on the CPU.
    ///
    /// The default sends one message to each rank, with the tag `1 << 62`.
    ///
    /// # Errors
    /// [`Error::Misuse`] unless there is an `f32` piece and a length for each rank.
    /// [`Error::Communication`] if a piece arrives with another length than expected.
    #[doc(alias = "all_to_all_single", alias = "alltoallv")]
    fn all_to_all(
        &self,
        pieces: Vec<Tensor<1>>,
        receive_lens: &[usize],
        device: &Device,
    ) -> Result<Vec<Tensor<1>>> {
        let rank = self.rank();
        check_all_to_all(&pieces, receive_lens, rank, self.size())?;

        let send_to = |peer: usize| {
            let mut piece = pieces[peer].clone();
            if !self.carries(device) {
                piece = host::fetch(piece);
            }
            self.send(peer, ALL_TO_ALL_TAG, Message::new(Vec::new(), vec![piece]))
        };
        let receive_from = |peer: usize| match self.receive(peer, ALL_TO_ALL_TAG)?.tensors.pop() {
            Some(piece) if piece.dims() == [receive_lens[peer]] => {
                Ok(host::send_to(piece, device.clone()))
            }
            _ => Err(Error::Communication(format!(
                "rank {rank} expects {} values from rank {peer} in an all-to-all, and got another number",
                receive_lens[peer]
            ))),
        };

        // Where a send waits for its receive, pairs of ranks take turns in one order for the whole
        // group, and the lower rank of each pair sends first.
        let takes_turns = self.needs_ordered_messages();
        if !takes_turns {
            for peer in (0..self.size()).filter(|&peer| peer != rank) {
                send_to(peer)?;
            }
        }

        let mut received = Vec::with_capacity(self.size());
        for peer in 0..self.size() {
            if peer == rank {
                received.push(pieces[rank].clone());
                continue;
            }
            if takes_turns && rank < peer {
                send_to(peer)?;
            }
            received.push(receive_from(peer)?);
            if takes_turns && rank > peer {
                send_to(peer)?;
            }
        }
        Ok(received)
    }

    /// Whether it takes tensors on `device`. Others are given to it as copies on the CPU.
    fn carries(&self, device: &Device) -> bool {
        *device == Device::flex()
    }

    /// Called by all ranks of a group in which each will send to the next and the previous, in a ring.
    fn connect_neighbours(&self) -> Result<()> {
        Ok(())
    }

    /// Shows that this rank is at work, so that those which wait for it go on waiting.
    fn note_progress(&self) {}

    /// Whether a send holds up its rank until it is received, so that ranks must make their transfers in one order.
    #[doc(hidden)]
    fn needs_ordered_messages(&self) -> bool {
        false
    }

    /// Called by all ranks before they wait for their devices. Fails if they have started different collectives.
    #[doc(hidden)]
    fn compare_calls(&self) -> Result<()> {
        Ok(())
    }

    /// The global number of a rank that is known to have failed.
    #[doc(hidden)]
    fn failed_rank(&self) -> Option<usize> {
        None
    }
}

/// Checks the arguments that `rank` gives to an all-to-all among `size` ranks.
pub(super) fn check_all_to_all(
    pieces: &[Tensor<1>],
    receive_lens: &[usize],
    rank: usize,
    size: usize,
) -> Result<()> {
    if pieces.len() != size || receive_lens.len() != size {
        return Err(Error::Misuse(format!(
            "an all-to-all among {size} ranks needs a piece and a length for each, not {} and {}",
            pieces.len(),
            receive_lens.len()
        )));
    }
    if pieces.iter().any(|piece| piece.dtype() != DType::F32) {
        return Err(Error::Misuse("an all-to-all takes only f32 pieces".into()));
    }
    if pieces[rank].dims() != [receive_lens[rank]] {
        return Err(Error::Misuse(format!(
            "in an all-to-all, rank {rank} sends itself {} values and expects {}",
            pieces[rank].dims()[0],
            receive_lens[rank]
        )));
    }
    Ok(())
}
