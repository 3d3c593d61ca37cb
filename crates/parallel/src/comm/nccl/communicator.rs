//! NCCL as a [`Communicator`].

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ashloom_core::engine::GroupRank;
use ashloom_core::host;
use ashloom_core::kernels::gpu::{Buffer, Gpu};
use burn::Tensor;
use burn::tensor::{DType, Device};
use cudarc::driver::CudaContext;
use serde::{Deserialize, Serialize};

use super::channel::{Call, Channel, Operation};
use super::collective::Running;
use super::library::Library;
use super::watchdog::Watchdog;
use crate::comm::communicator::{Collective, Communicator, Message, Pending, check_all_to_all};
use crate::comm::conformance::self_test;
use crate::comm::group::Group;
use crate::comm::transport::digest_of;
use crate::error::{Error, Result};
use crate::lock::lock;

/// The host's transport carries every announcement with this tag, so that they keep their order.
const ANNOUNCEMENT_TAG: u64 = 0;

/// The collectives that one rank has started in one group.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct CallDigest {
    count: u64,
    hash: u64,
}

/// What all groups of one rank share.
struct Rank {
    gpu: Gpu,
    context: Arc<CudaContext>,
    watchdog: Arc<Watchdog>,
    /// By the group's name.
    digests: Mutex<BTreeMap<String, CallDigest>>,
}

pub(crate) struct Nccl {
    host: Arc<dyn Communicator>,
    rank: Arc<Rank>,
    /// The same on all members, and for no other group.
    name: String,
    /// Made at the first call.
    channel: OnceLock<Channel>,
    /// By sender and tag. NCCL has no tags, so messages are received as they were sent, and wait here.
    early: Mutex<BTreeMap<(usize, u64), VecDeque<Message>>>,
}

/// What the host's transport carries of a message.
#[derive(Serialize, Deserialize)]
struct Announcement {
    tag: u64,
    header: Vec<u8>,
    /// Each tensor's length and type.
    tensors: Vec<(usize, DType)>,
}

fn garbled(error: serde_json::Error) -> Error {
    Error::Communication(format!("a message between ranks is garbled: {error}"))
}

impl Nccl {
    /// `host` with NCCL for the tensors on `device`, which is CUDA's device number `ordinal`.
    pub(crate) fn over(
        host: Arc<dyn Communicator>,
        device: &Device,
        ordinal: usize,
        deadline: Duration,
    ) -> Result<Self> {
        Library::get()?;
        let context = CudaContext::new(ordinal)
            .map_err(|cause| Error::Device(format!("CUDA failed: {cause}")))?;
        let watchdog = Arc::new(Watchdog::start(host.clone(), deadline)?);
        let rank = Rank {
            gpu: Gpu::new(device)?,
            context,
            watchdog,
            digests: Mutex::default(),
        };
        Ok(Self::group(host, Arc::new(rank), "world".into()))
    }

    /// Runs the transport's self-test, and frees the communicators that it made.
    pub(crate) fn test(self) -> Result<()> {
        let result = self_test(&self, self.rank.gpu.device());
        // After an abort, the watchdog's reason says more than the test's.
        self.rank.watchdog.check()?;
        result?;
        // A rank must not free its communicators while another is still using them.
        self.exchange("the end of NCCL's self-test", Vec::new())?;
        Ok(())
    }

    fn group(host: Arc<dyn Communicator>, rank: Arc<Rank>, name: String) -> Self {
        lock(&rank.digests).entry(name.clone()).or_default();
        Self {
            host,
            rank,
            name,
            channel: OnceLock::new(),
            early: Mutex::default(),
        }
    }

    fn channel(&self) -> Result<&Channel> {
        if let Some(channel) = self.channel.get() {
            return Ok(channel);
        }
        let Rank {
            gpu,
            context,
            watchdog,
            ..
        } = &*self.rank;
        let channel = Channel::connect(&*self.host, gpu, context, watchdog.clone())?;
        Ok(self.channel.get_or_init(|| channel))
    }

    /// Adds a collective to the group's digest. `arguments` must be the same on all members.
    fn note_call(&self, arguments: impl std::hash::Hash) {
        let mut digests = lock(&self.rank.digests);
        let digest = digests.entry(self.name.clone()).or_default();
        digest.count += 1;
        digest.hash = digest_of((digest.hash, arguments));
    }

    /// Receives the next message that `sender` sent, whatever its tag, and keeps it.
    fn receive_next(&self, channel: &Channel, sender: usize) -> Result<()> {
        let announcement = self.host.receive(sender, ANNOUNCEMENT_TAG)?.header;
        let announcement: Announcement = serde_json::from_slice(&announcement).map_err(garbled)?;

        let mut calls = Vec::new();
        for &(len, dtype) in announcement.tensors.iter().filter(|(len, _)| *len > 0) {
            calls.push(Call::in_place(
                Operation::ReceiveFrom(sender),
                self.rank.gpu.empty(len, dtype)?,
            ));
        }
        let mut received = channel.launch("receive", calls)?.into_outputs().into_iter();

        let mut tensors = Vec::new();
        for (len, dtype) in announcement.tensors {
            if len == 0 {
                tensors.push(Tensor::empty([0], (&Device::flex(), dtype)));
            } else {
                tensors.extend(received.next().map(Buffer::into_flat));
            }
        }
        self.keep(
            sender,
            announcement.tag,
            Message::new(announcement.header, tensors),
        );
        Ok(())
    }

    fn keep(&self, sender: usize, tag: u64, message: Message) {
        lock(&self.early)
            .entry((sender, tag))
            .or_default()
            .push_back(message);
    }

    fn take_kept(&self, sender: usize, tag: u64) -> Option<Message> {
        lock(&self.early).get_mut(&(sender, tag))?.pop_front()
    }
}

impl Communicator for Nccl {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn size(&self) -> usize {
        self.host.size()
    }

    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>> {
        let host = self.host.subgroup(name, members)?;
        let name = format!(
            "{}/{name} from rank {}",
            self.name,
            members.first().copied().unwrap_or(0)
        );
        Ok(Arc::new(Self::group(host, self.rank.clone(), name)))
    }

    /// Making a communicator takes all its ranks, so it cannot be left to the first send.
    fn connect_neighbours(&self) -> Result<()> {
        if self.size() > 1 {
            self.channel()?;
        }
        Ok(())
    }

    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        let lens = collective.whole_lens(&tensors);
        let dtypes: Vec<_> = tensors.iter().map(Tensor::dtype).collect();
        self.note_call((collective.name(), &lens, dtypes));

        let place = GroupRank {
            rank: self.rank(),
            size: self.size(),
        };
        let running = Running::start(
            self.channel()?,
            &self.rank.gpu,
            place,
            collective,
            tensors,
            &lens,
        )?;
        Ok(Box::new(running))
    }

    /// One group of sends and receives, which NCCL runs as one kernel.
    fn all_to_all(
        &self,
        pieces: Vec<Tensor<1>>,
        receive_lens: &[usize],
        device: &Device,
    ) -> Result<Vec<Tensor<1>>> {
        if !self.carries(device) {
            return self.host.all_to_all(pieces, receive_lens, device);
        }
        let rank = self.rank();
        check_all_to_all(&pieces, receive_lens, rank, self.size())?;
        self.note_call("all-to-all");

        let mut results = vec![host::flat(Vec::new()); self.size()];
        let mut calls = Vec::new();
        for (peer, piece) in pieces.into_iter().enumerate() {
            if peer == rank {
                results[rank] = piece;
                continue;
            }
            if piece.dims() != [0] {
                calls.push(Call::in_place(Operation::SendTo(peer), Buffer::of(piece)?));
            }
            if receive_lens[peer] > 0 {
                let buffer = self.rank.gpu.empty(receive_lens[peer], DType::F32)?;
                calls.push(Call::in_place(Operation::ReceiveFrom(peer), buffer));
            }
        }

        let operations: Vec<_> = calls.iter().map(|call| call.operation).collect();
        let outputs = self.channel()?.launch("all-to-all", calls)?.into_outputs();
        for (operation, output) in operations.into_iter().zip(outputs) {
            if let Operation::ReceiveFrom(peer) = operation {
                results[peer] = output.into_flat();
            }
        }
        Ok(results)
    }

    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        if to == self.rank() {
            self.keep(to, tag, message);
            return Ok(());
        }
        let Message { header, tensors } = message;
        let Some(channel) = self.channel.get() else {
            let on_host = tensors.into_iter().map(host::fetch).collect();
            return self.host.send(to, tag, Message::new(header, on_host));
        };

        // The first send to a rank blocks until that rank receives, so the announcement must leave
        // before it.
        let described = tensors
            .iter()
            .map(|tensor| (tensor.dims()[0], tensor.dtype()));
        let announcement = Announcement {
            tag,
            header,
            tensors: described.collect(),
        };
        let announcement = serde_json::to_vec(&announcement).map_err(garbled)?;
        self.host
            .send(to, ANNOUNCEMENT_TAG, Message::new(announcement, Vec::new()))?;

        let mut calls = Vec::new();
        for tensor in tensors.into_iter().filter(|tensor| tensor.dims() != [0]) {
            calls.push(Call::in_place(Operation::SendTo(to), Buffer::of(tensor)?));
        }
        channel.launch("send", calls)?.detach();
        Ok(())
    }

    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        loop {
            if let Some(message) = self.take_kept(from, tag) {
                return Ok(message);
            }
            let Some(channel) = self.channel.get() else {
                return self.host.receive(from, tag);
            };
            self.receive_next(channel, from)?;
        }
    }

    /// Results that were read after an abort are garbage. A rank exchanges them before it uses them, so it finds out here.
    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.rank.watchdog.check()?;
        self.host.exchange(operation, bytes)
    }

    fn carries(&self, device: &Device) -> bool {
        device == self.rank.gpu.device()
    }

    fn note_progress(&self) {
        self.host.note_progress();
    }

    fn needs_ordered_messages(&self) -> bool {
        true
    }

    fn compare_calls(&self) -> Result<()> {
        self.rank.watchdog.check()?;
        let own = lock(&self.rank.digests).clone();
        let host_world = Group::plain("world", self.host.clone());
        let by_rank = host_world.exchange("comparing NCCL calls", own.clone())?;
        for (other_rank, digests) in by_rank.iter().enumerate() {
            for (name, digest) in digests {
                if let Some(own_digest) = own.get(name)
                    && own_digest != digest
                {
                    return Err(Error::Communication(format!(
                        "ranks {} and {other_rank} made different NCCL calls in the group `{name}` ({} and {} of them); \
                         all ranks must run the same model on micro-batches of the same shapes",
                        self.rank(),
                        own_digest.count,
                        digest.count
                    )));
                }
            }
        }
        Ok(())
    }
}
