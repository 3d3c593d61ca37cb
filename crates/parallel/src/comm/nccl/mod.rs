//! The transport between CUDA devices. Another transport, the host's, sets it up and carries all that is not a tensor.
//!
//! No call waits for the device or for another rank: each is queued on its group's stream, and overlaps with the kernels
//! launched until its result is used. NCCL hangs if ranks make different calls. So ranks compare a digest of their calls
//! once a step, and a watchdog aborts any call that outlasts the job's deadline.

mod channel;
mod collective;
mod comm;
mod library;
mod watchdog;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use ashloom_core::host;
use ashloom_core::kernels::gpu::{Buffer, Gpu};
use burn::Tensor;
use burn::tensor::{DType, Device};
use channel::{Call, Channel, Operation};
use collective::Running;
use cudarc::driver::CudaContext;
use library::Library;
use serde::{Deserialize, Serialize};
use watchdog::Watchdog;

use super::{Collective, Communicator, Group, Message, Pending, self_test};
use crate::{Error, Job, Result};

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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
    ) -> Result<Self> {
        Library::get()?;
        let context = CudaContext::new(ordinal)
            .map_err(|cause| Error::Device(format!("CUDA failed: {cause}")))?;
        let watchdog = Arc::new(Watchdog::start(host.clone(), Job::current()?.deadline())?);
        let rank = Rank {
            gpu: Gpu::new(device)?,
            context,
            watchdog,
            digests: Mutex::default(),
        };
        Ok(Self::group(host, Arc::new(rank), "world".into()))
    }

    /// Runs the transport's self-test, on communicators that are freed afterwards.
    pub(crate) fn test(host: Arc<dyn Communicator>, device: &Device, ordinal: usize) -> Result<()> {
        let nccl = Self::over(host, device, ordinal)?;
        let result = self_test(&nccl, device);
        nccl.rank.watchdog.check().and(result)?;
        // A rank must not free its communicators while another is still using them.
        nccl.exchange("the end of NCCL's self-test", Vec::new())
            .map(drop)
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

    fn note_call(&self, collective: &Collective, lens: &[usize], tensors: &[Tensor<1>]) {
        let mut digests = lock(&self.rank.digests);
        let digest = digests.entry(self.name.clone()).or_default();
        let dtypes: Vec<_> = tensors.iter().map(Tensor::dtype).collect();
        let mut hasher = DefaultHasher::new();
        (digest.hash, collective.name(), lens, dtypes).hash(&mut hasher);
        *digest = CallDigest {
            count: digest.count + 1,
            hash: hasher.finish(),
        };
    }

    /// The next message that `sender` sent, with its tag.
    fn receive_next(&self, channel: &Channel, sender: usize) -> Result<(u64, Message)> {
        let announcement = self.host.receive(sender, 0)?.header;
        let Announcement {
            tag,
            header,
            tensors,
        } = serde_json::from_slice(&announcement).map_err(garbled)?;
        let mut calls = Vec::new();
        for &(len, dtype) in tensors.iter().filter(|(len, _)| *len > 0) {
            calls.push(Call::in_place(
                Operation::ReceiveFrom(sender),
                self.rank.gpu.empty(len, dtype)?,
            ));
        }
        let mut received = channel.launch("receive", calls)?.into_outputs().into_iter();
        let tensor = |(len, dtype): (usize, DType)| match len {
            0 => Some(Tensor::empty([0], (&Device::flex(), dtype))),
            _ => received.next().map(Buffer::into_flat),
        };
        Ok((
            tag,
            Message {
                header,
                tensors: tensors.into_iter().filter_map(tensor).collect(),
            },
        ))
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
        let lens = match &collective {
            Collective::AllGather(lens) => lens.clone(),
            _ => tensors.iter().map(|tensor| tensor.dims()[0]).collect(),
        };
        self.note_call(&collective, &lens, &tensors);
        let place = (self.rank(), self.size());
        Ok(Box::new(Running::start(
            self.channel()?,
            &self.rank.gpu,
            place,
            collective,
            tensors,
            &lens,
        )?))
    }

    fn send(&self, to: usize, tag: u64, Message { header, tensors }: Message) -> Result<()> {
        if to == self.rank() {
            lock(&self.early)
                .entry((to, tag))
                .or_default()
                .push_back(Message { header, tensors });
            return Ok(());
        }
        let Some(channel) = self.channel.get() else {
            return self.host.send(
                to,
                tag,
                Message {
                    header,
                    tensors: tensors.into_iter().map(host::fetch).collect(),
                },
            );
        };
        // The first send to a rank blocks until that rank receives, so the announcement must leave before it.
        let described = tensors
            .iter()
            .map(|tensor| (tensor.dims()[0], tensor.dtype()))
            .collect();
        let announcement = serde_json::to_vec(&Announcement {
            tag,
            header,
            tensors: described,
        })
        .map_err(garbled)?;
        self.host
            .send(to, 0, Message::new(announcement, Vec::new()))?;
        let mut calls = Vec::new();
        for tensor in tensors.into_iter().filter(|tensor| tensor.dims() != [0]) {
            calls.push(Call::in_place(Operation::SendTo(to), Buffer::of(tensor)?));
        }
        channel.launch("send", calls)?.detach();
        Ok(())
    }

    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        loop {
            if let Some(message) = lock(&self.early)
                .get_mut(&(from, tag))
                .and_then(VecDeque::pop_front)
            {
                return Ok(message);
            }
            let Some(channel) = self.channel.get() else {
                return self.host.receive(from, tag);
            };
            let (its_tag, message) = self.receive_next(channel, from)?;
            lock(&self.early)
                .entry((from, its_tag))
                .or_default()
                .push_back(message);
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
        let by_rank = Group::plain("world", self.host.clone())
            .exchange("comparing NCCL calls", own.clone())?;
        for (other_rank, digests) in by_rank.iter().enumerate() {
            let differs = |(name, digest): &(&String, &CallDigest)| {
                own.get(*name).is_some_and(|own| own != *digest)
            };
            if let Some((name, digest)) = digests.iter().find(differs) {
                return Err(Error::Communication(format!(
                    "ranks {} and {other_rank} made different NCCL calls in the group `{name}` ({} and {} of them); \
                     all ranks must run the same model on micro-batches of the same shapes",
                    self.rank(),
                    own[name].count,
                    digest.count
                )));
            }
        }
        Ok(())
    }
}
