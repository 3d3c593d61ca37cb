//! The transport between threads of one process. Tensors are shared, not copied, and summed in rank order.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ashloom_core::engine::Cpu;
use ashloom_core::engine::host::{self, Values};
use ashloom_store::balanced;
use burn::Tensor;

use super::hub::{Address, Channel, Hub, Letter};
use super::{Collective, Communicator, Message, Pending};
use crate::{Error, Result};

/// From this many values on, more than two ranks divide the work of a sum and then gather it.
const DIVIDED_SUM: usize = 4096;

#[derive(Clone)]
pub(crate) struct Local {
    hub: Arc<Hub>,
    name: Arc<str>,
    /// Global ranks.
    members: Arc<[usize]>,
    rank: usize,
    collectives: Arc<AtomicU64>,
}

impl Local {
    pub(crate) fn world(hub: Arc<Hub>, rank: usize) -> Self {
        Self { members: (0..hub.size()).collect(), hub, name: "world".into(), rank, collectives: Arc::default() }
    }

    fn address(&self, from: usize, to: usize, channel: Channel) -> Result<Address> {
        Ok(Address { group: self.name.clone(), from: self.global(from)?, to: self.global(to)?, channel })
    }

    fn global(&self, rank: usize) -> Result<usize> {
        self.members
            .get(rank)
            .copied()
            .ok_or_else(|| Error::Misuse(format!("the group `{}` has no rank {rank}", self.name)))
    }

    fn post_to_all(&self, channel: Channel, operation: &Arc<str>, message: Message) -> Result<()> {
        (0..self.size()).try_for_each(|to| {
            self.hub.post(
                self.address(self.rank, to, channel)?,
                Letter { operation: operation.clone(), message: message.clone() },
            )
        })
    }

    fn collect_from_all(&self, channel: Channel, operation: &Arc<str>) -> Result<Vec<Message>> {
        (0..self.size()).map(|from| self.hub.collect(&self.address(from, self.rank, channel)?, operation)).collect()
    }

    fn next_collective(&self) -> u64 {
        self.collectives.fetch_add(1, Ordering::Relaxed)
    }
}

impl Communicator for Local {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>> {
        let rank = members.iter().position(|&member| member == self.rank);
        let rank = rank.ok_or_else(|| Error::Misuse(format!("rank {} is not among {members:?}", self.rank)))?;
        let members = members.iter().map(|&member| self.global(member)).collect::<Result<_>>()?;
        let name = format!("{}/{name}", self.name).into();
        Ok(Arc::new(Self { hub: self.hub.clone(), name, members, rank, collectives: Arc::default() }))
    }

    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        let lens = match &collective {
            Collective::AllGather(lens) => lens.clone(),
            _ => tensors.iter().map(|tensor| tensor.dims()[0]).collect(),
        };
        let total: usize = lens.iter().sum();
        let operation = format!("{} of {total} values in {}", collective.name(), self.name).into();
        let number = self.next_collective();
        self.post_to_all(Channel::Collective(number, 0), &operation, Message { header: Vec::new(), tensors })?;
        Ok(Box::new(LocalPending { group: self.clone(), collective, lens, number, operation, arrived: None }))
    }

    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        self.hub
            .post(self.address(self.rank, to, Channel::Tagged(tag))?, Letter { operation: "message".into(), message })
    }

    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        self.hub.collect(&self.address(from, self.rank, Channel::Tagged(tag))?, &"message".into())
    }

    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (channel, operation) = (Channel::Collective(self.next_collective(), 0), operation.into());
        self.post_to_all(channel, &operation, Message { header: bytes, tensors: Vec::new() })?;
        Ok(self.collect_from_all(channel, &operation)?.into_iter().map(|message| message.header).collect())
    }
}

struct LocalPending {
    group: Local,
    collective: Collective,
    /// The whole length of each tensor.
    lens: Vec<usize>,
    number: u64,
    operation: Arc<str>,
    arrived: Option<Vec<Message>>,
}

impl LocalPending {
    /// Combines the ranks' versions of each tensor in turn, letting go of them as it does. `shares` says whether they
    /// are shares or whole.
    fn combine(
        &self,
        messages: Vec<Message>,
        shares: bool,
        combine: impl Fn(&[Values]) -> Vec<f32>,
    ) -> Result<Vec<Tensor<1>>> {
        let mut by_rank: Vec<_> =
            messages.into_iter().map(|message| message.tensors.into_iter().map(Values::of)).collect();
        let size = by_rank.len();
        let combined = self.lens.iter().map(|&len| {
            let expected = |rank| if shares { balanced(len, size, rank).len() } else { len };
            let next = by_rank
                .iter_mut()
                .enumerate()
                .map(|(rank, rest)| rest.next().filter(|values| values.len() == expected(rank)));
            let versions: Option<Vec<Values>> = next.collect();
            let mismatch =
                || Error::Communication(format!("ranks gave tensors of different lengths to `{}`", self.operation));
            Ok(host::flat(combine(&versions.ok_or_else(mismatch)?)))
        });
        combined.collect()
    }
}

fn sum(versions: &[Values], range: std::ops::Range<usize>) -> Vec<f32> {
    let (cpu, part) = (Cpu::best(), |rank: usize| &versions[rank][range.clone()]);
    let mut sum = if versions.len() == 1 { part(0).to_vec() } else { cpu.add(part(0), part(1)) };
    (2..versions.len()).for_each(|rank| cpu.add_assign(&mut sum, part(rank)));
    sum
}

fn join(shares: &[Values]) -> Vec<f32> {
    shares.iter().map(|share| &**share).collect::<Vec<_>>().concat()
}

impl Pending for LocalPending {
    fn wait(&mut self) -> Result<()> {
        if self.arrived.is_none() {
            self.arrived = Some(self.group.collect_from_all(Channel::Collective(self.number, 0), &self.operation)?);
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        self.wait()?;
        let (arrived, size) = (self.arrived.take().unwrap_or_default(), self.group.size());
        let own_share = |versions: &[Values]| sum(versions, balanced(versions[0].len(), size, self.group.rank));
        match self.collective {
            Collective::AllGather(_) => self.combine(arrived, true, join),
            Collective::ReduceScatter => self.combine(arrived, false, own_share),
            Collective::AllReduce if size <= 2 || self.lens.iter().sum::<usize>() < DIVIDED_SUM => {
                self.combine(arrived, false, |versions| sum(versions, 0..versions[0].len()))
            }
            Collective::AllReduce => {
                let (second_round, tensors) =
                    (Channel::Collective(self.number, 1), self.combine(arrived, false, own_share)?);
                self.group.post_to_all(second_round, &self.operation, Message { header: Vec::new(), tensors })?;
                self.combine(self.group.collect_from_all(second_round, &self.operation)?, true, join)
            }
        }
    }
}
