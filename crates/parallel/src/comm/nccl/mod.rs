//! The transport between CUDA devices. Another transport sets it up, carries all that is not a tensor, and shows that
//! all ranks have come to the same operation before NCCL, which would hang otherwise, is called.

mod calls;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ashloom_store::balanced;
use burn::Tensor;
use burn::tensor::{DType, Device};
use calls::{Call, Channel, Pinned};

use super::{Collective, Communicator, Message, Pending, self_test};
use crate::device::{Found, synchronize};
use crate::{Error, Job, Result};

#[derive(Clone)]
pub(crate) struct Nccl {
    host: Arc<dyn Communicator>,
    device: Device,
    ordinal: usize,
    deadline: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// For collectives; made at the first.
    all: Option<Channel>,
    /// By sender and receiver. Each direction has its own, so that a send which waits holds up nothing else.
    links: BTreeMap<(usize, usize), Channel>,
    /// By sender and tag. NCCL has no tags, so messages are received as they were sent and kept here.
    early: BTreeMap<(usize, u64), VecDeque<Message>>,
}

/// A message's tag and header, and each tensor's length and whether it is bf16.
type Announcement = (u64, Vec<u8>, Vec<(usize, bool)>);

fn dtype_of(is_bf16: bool) -> DType {
    if is_bf16 { DType::BF16 } else { DType::F32 }
}

fn garbled(error: serde_json::Error) -> Error {
    Error::Communication(format!("a message between ranks is garbled: {error}"))
}

impl Nccl {
    /// `host` with NCCL for the tensors, tested; or unchanged where ranks share a GPU, which NCCL refuses.
    pub(crate) fn over(host: Arc<dyn Communicator>, found: &Found) -> Result<Arc<dyn Communicator>> {
        if host.size() == 1 || found.is_shared {
            return Ok(host);
        }
        if !calls::is_installed() {
            return Err(Error::Device(
                "NCCL's library is not found; install it, or build without the `nccl` feature".into(),
            ));
        }
        let (device, deadline) = (found.device.clone(), Job::current()?.deadline());
        let nccl = Self { host, device, ordinal: found.ordinal, deadline, state: Arc::default() };
        self_test(&nccl, &found.device)?;
        Ok(Arc::new(nccl))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pinned(&self, tensors: Vec<Tensor<1>>, room: impl IntoIterator<Item = (usize, DType)>) -> Result<Vec<Pinned>> {
        let room = room.into_iter().map(|(len, dtype)| Pinned::empty(len, dtype, &self.device));
        let all = tensors.into_iter().map(Pinned::new).chain(room).collect::<Result<_>>()?;
        synchronize(&self.device).map(|()| all)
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
        Ok(Arc::new(Self { host: self.host.subgroup(name, members)?, state: Arc::default(), ..self.clone() }))
    }

    /// All ranks go through the links in one order. A first message on each makes NCCL connect, for which it blocks.
    fn connect_neighbours(&self) -> Result<()> {
        let (rank, size, state) = (self.rank(), self.size(), &mut self.lock());
        let neighbours = [(rank + 1) % size, (rank + size - 1) % size].into_iter().filter(|&other| other != rank);
        for (from, to) in neighbours.flat_map(|other| [(rank, other), (other, rank)]).collect::<BTreeSet<_>>() {
            let mut link =
                Channel::connect(&*self.host.subgroup(&format!("link {from} {to}"), &[from, to])?, self.ordinal)?;
            let tensors = self.pinned(Vec::new(), [(1, DType::F32)])?;
            link.start(tensors, |one| {
                vec![if rank == from { Call::Send(&one[0], 1) } else { Call::Receive(&one[0], 0) }]
            })?;
            link.wait(self.deadline, "connecting")?;
            state.links.insert((from, to), link);
        }
        Ok(())
    }

    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        Ok(Box::new(Started { group: self.clone(), collective, tensors, has_met: false }))
    }

    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        let state = &mut self.lock();
        let Some(link) = state.links.get_mut(&(self.rank(), to)) else {
            let tensors = message.tensors.into_iter().map(ashloom_core::engine::host::fetch).collect();
            return self.host.send(to, tag, Message { tensors, ..message });
        };
        let shapes = message.tensors.iter().map(|tensor| (tensor.dims()[0], tensor.dtype() == DType::BF16)).collect();
        let header = serde_json::to_vec::<Announcement>(&(tag, message.header, shapes)).map_err(garbled)?;
        let tensors = self.pinned(message.tensors, [])?;
        link.start(tensors, |all| all.iter().filter(|one| one.len() > 0).map(|one| Call::Send(one, 1)).collect())?;
        self.host.send(to, 0, Message { header, tensors: Vec::new() })
    }

    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        let State { links, early, .. } = &mut *self.lock();
        let Some(link) = links.get_mut(&(from, self.rank())) else { return self.host.receive(from, tag) };
        loop {
            if let Some(message) = early.get_mut(&(from, tag)).and_then(VecDeque::pop_front) {
                return Ok(message);
            }
            let (its_tag, header, shapes): Announcement =
                serde_json::from_slice(&self.host.receive(from, 0)?.header).map_err(garbled)?;
            let room = self.pinned(Vec::new(), shapes.into_iter().map(|(len, is_bf16)| (len, dtype_of(is_bf16))))?;
            let tensors = room.iter().map(|room| room.tensor.clone()).collect();
            link.start(room, |all| all.iter().filter(|one| one.len() > 0).map(|one| Call::Receive(one, 0)).collect())?;
            link.wait(self.deadline, "receive")?;
            early.entry((from, its_tag)).or_default().push_back(Message { header, tensors });
        }
    }

    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.host.exchange(operation, bytes)
    }

    fn carries(&self, device: &Device) -> bool {
        *device == self.device
    }

    fn note_progress(&self) {
        self.host.note_progress();
    }
}

/// NCCL is called only on finishing, which ranks do in one order. So no two of its collectives wait for each other.
struct Started {
    group: Nccl,
    collective: Collective,
    tensors: Vec<Tensor<1>>,
    has_met: bool,
}

impl Started {
    fn lens(&self) -> Vec<usize> {
        match &self.collective {
            Collective::AllGather(lens) => lens.clone(),
            _ => self.tensors.iter().map(|tensor| tensor.dims()[0]).collect(),
        }
    }
}

impl Pending for Started {
    fn wait(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.has_met, true) {
            self.group.host.exchange(&format!("{} of {:?} values", self.collective.name(), self.lens()), Vec::new())?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        self.wait()?;
        let (lens, Self { group, collective, tensors, .. }) = (self.lens(), *self);
        let (size, count) = (group.size(), tensors.len());
        let result_len =
            |len| if collective == Collective::ReduceScatter { balanced(len, size, group.rank()).len() } else { len };
        let room: Vec<_> = lens.iter().zip(&tensors).map(|(&len, tensor)| (result_len(len), tensor.dtype())).collect();
        let pinned = group.pinned(tensors, room)?;
        let results = pinned[count..].iter().map(|room| room.tensor.clone()).collect();

        let state = &mut group.lock();
        let channel = match state.all.take() {
            Some(channel) => channel,
            None => Channel::connect(&*group.host, group.ordinal)?,
        };
        let channel = state.all.insert(channel);
        // NCCL's own reduce-scatter and all-gather need equal shares, so each share is a call with its owner as the root.
        channel.start(pinned, |all| {
            let mut calls = Vec::new();
            for ((from, to), &len) in all[..count].iter().zip(&all[count..]).zip(&lens) {
                let shares =
                    (0..size).map(|root| (root, balanced(len, size, root))).filter(|(_, share)| !share.is_empty());
                match collective {
                    Collective::AllReduce => calls.extend((len > 0).then_some(Call::AllReduce { from, to })),
                    Collective::ReduceScatter => {
                        calls.extend(shares.map(|(root, share)| Call::Reduce {
                            from: (from, share.start),
                            to,
                            len: share.len(),
                            root,
                        }));
                    }
                    Collective::AllGather(_) => {
                        calls.extend(shares.map(|(root, share)| Call::Broadcast {
                            from,
                            to: (to, share.start),
                            len: share.len(),
                            root,
                        }));
                    }
                }
            }
            calls
        })?;
        channel.wait(group.deadline, collective.name()).map(|()| results)
    }
}
