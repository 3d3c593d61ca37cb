//! Groups and collectives on top of letters. Sums are taken in rank order, so both transports give the same bits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ashloom_core::engine::Cpu;
use ashloom_core::host::{self, Values};
use ashloom_store::balanced;
use burn::Tensor;
use burn::tensor::DType;

use super::post::{Address, Channel, Letter, Post};
use super::{Collective, Communicator, Message, Pending};
use crate::{Error, Result};

/// From this many values on, more than two ranks divide the work of a sum and then gather it.
const DIVIDED_SUM: usize = 4096;
/// A larger group passes small values on in doubling rounds, instead of each rank writing to all.
const MOST_DIRECT: usize = 16;

#[derive(Clone)]
pub(crate) struct Postal {
    post: Arc<dyn Post>,
    name: Arc<str>,
    /// Global ranks.
    members: Arc<[usize]>,
    rank: usize,
    collectives: Arc<AtomicU64>,
}

impl Postal {
    /// A group of all `size` ranks of `post`.
    pub(crate) fn all(post: Arc<dyn Post>, name: &str, rank: usize, size: usize) -> Self {
        Self {
            post,
            name: name.into(),
            members: (0..size).collect(),
            rank,
            collectives: Arc::default(),
        }
    }

    fn address(&self, from: usize, to: usize, channel: Channel) -> Result<Address> {
        Ok(Address {
            group: self.name.clone(),
            from: self.global(from)?,
            to: self.global(to)?,
            channel,
        })
    }

    fn global(&self, rank: usize) -> Result<usize> {
        self.members
            .get(rank)
            .copied()
            .ok_or_else(|| Error::Misuse(format!("the group `{}` has no rank {rank}", self.name)))
    }

    fn write_to(
        &self,
        to: usize,
        channel: Channel,
        operation: &Arc<str>,
        message: Message,
    ) -> Result<()> {
        self.post.send(
            self.address(self.rank, to, channel)?,
            Letter {
                operation: operation.clone(),
                message,
            },
        )
    }

    fn read_from(&self, from: usize, channel: Channel, operation: &Arc<str>) -> Result<Message> {
        let address = self.address(from, self.rank, channel)?;
        self.post
            .collect(&address, operation)?
            .open(&address, operation)
    }

    /// Each rank starts with its successor, so that not all write to the same one at once.
    fn write_to_all(
        &self,
        channel: Channel,
        operation: &Arc<str>,
        message: impl Fn(usize) -> Message,
    ) -> Result<()> {
        let mut ranks = (1..=self.size()).map(|step| (self.rank + step) % self.size());
        ranks.try_for_each(|to| self.write_to(to, channel, operation, message(to)))
    }

    fn read_from_all(&self, channel: Channel, operation: &Arc<str>) -> Result<Vec<Message>> {
        (0..self.size())
            .map(|from| self.read_from(from, channel, operation))
            .collect()
    }

    fn next_collective(&self) -> u64 {
        self.collectives.fetch_add(1, Ordering::Relaxed)
    }

    /// Bruck's all-gather: after round `r` a rank has the values of the `2^(r+1)` ranks from itself on.
    fn exchange_in_rounds(
        &self,
        number: u64,
        operation: &Arc<str>,
        bytes: Vec<u8>,
    ) -> Result<Vec<Vec<u8>>> {
        let (size, mut known) = (self.size(), vec![bytes]);
        for round in 0..size.next_power_of_two().ilog2() {
            let (distance, channel) = (1 << round, Channel::Collective(number, round as u8));
            let framed = known
                .iter()
                .take(size - distance)
                .flat_map(|bytes| [&bytes.len().to_le_bytes()[..], bytes].concat());
            let message = Message {
                header: framed.collect(),
                tensors: Vec::new(),
            };
            self.write_to(
                (self.rank + size - distance) % size,
                channel,
                operation,
                message,
            )?;
            let header = self
                .read_from((self.rank + distance) % size, channel, operation)?
                .header;
            let mut rest = &header[..];
            while let Some((len, after)) = rest.split_first_chunk() {
                let (bytes, after) = after.split_at(usize::from_le_bytes(*len).min(after.len()));
                known.push(bytes.to_vec());
                rest = after;
            }
        }
        known.rotate_right(self.rank);
        Ok(known)
    }
}

fn of_tensors(tensors: Vec<Tensor<1>>) -> Message {
    Message {
        header: Vec::new(),
        tensors,
    }
}

impl Communicator for Postal {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>> {
        let rank = members.iter().position(|&member| member == self.rank);
        let rank = rank
            .ok_or_else(|| Error::Misuse(format!("rank {} is not among {members:?}", self.rank)))?;
        let members = members
            .iter()
            .map(|&member| self.global(member))
            .collect::<Result<_>>()?;
        let name = format!("{}/{name}", self.name).into();
        Ok(Arc::new(Self {
            post: self.post.clone(),
            name,
            members,
            rank,
            collectives: Arc::default(),
        }))
    }

    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        let lens = match &collective {
            Collective::AllGather(lens) => lens.clone(),
            _ => tensors.iter().map(|tensor| tensor.dims()[0]).collect(),
        };
        let (total, size, number) = (
            lens.iter().sum::<usize>(),
            self.size(),
            self.next_collective(),
        );
        let operation = format!("{} of {total} values in {}", collective.name(), self.name).into();
        // Two threads do better to add all values each than to meet twice.
        let is_worth_dividing = total >= DIVIDED_SUM && (size > 2 || !self.post.shares_memory());
        let is_divided = collective == Collective::ReduceScatter
            || (collective == Collective::AllReduce && is_worth_dividing);
        let share =
            |tensor: &Tensor<1>, rank| host::window(tensor, balanced(tensor.dims()[0], size, rank));
        self.write_to_all(Channel::Collective(number, 0), &operation, |to| {
            of_tensors(if is_divided {
                tensors.iter().map(|tensor| share(tensor, to)).collect()
            } else {
                tensors.clone()
            })
        })?;
        let (group, types) = (self.clone(), tensors.iter().map(Tensor::dtype).collect());
        Ok(Box::new(Started {
            group,
            collective,
            is_divided,
            lens,
            types,
            number,
            operation,
            arrived: None,
        }))
    }

    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        self.write_to(to, Channel::Tagged(tag), &"message".into(), message)
    }

    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        self.read_from(from, Channel::Tagged(tag), &"message".into())
    }

    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (number, operation) = (self.next_collective(), operation.into());
        if self.size() > MOST_DIRECT {
            return self.exchange_in_rounds(number, &operation, bytes);
        }
        let channel = Channel::Collective(number, 0);
        self.write_to_all(channel, &operation, |_| Message {
            header: bytes.clone(),
            tensors: Vec::new(),
        })?;
        Ok(self
            .read_from_all(channel, &operation)?
            .into_iter()
            .map(|message| message.header)
            .collect())
    }

    fn note_progress(&self) {
        self.post.note_progress();
    }

    fn failed_rank(&self) -> Option<usize> {
        self.post.failed_rank()
    }
}

struct Started {
    group: Postal,
    collective: Collective,
    /// Whether each rank was sent only its share to add up.
    is_divided: bool,
    /// The whole length of each tensor.
    lens: Vec<usize>,
    types: Vec<DType>,
    number: u64,
    operation: Arc<str>,
    arrived: Option<Vec<Message>>,
}

impl Started {
    /// Combines the ranks' versions of each tensor in turn, letting go of them as it does. `expected` gives a version's
    /// length from the whole one and its sender.
    fn combine(
        &self,
        messages: Vec<Message>,
        expected: impl Fn(usize, usize) -> usize,
        combine: impl Fn(Vec<Values>) -> Tensor<1>,
    ) -> Result<Vec<Tensor<1>>> {
        let mut by_rank: Vec<_> = messages
            .into_iter()
            .map(|message| message.tensors.into_iter().map(Values::of))
            .collect();
        let combined = self.lens.iter().zip(&self.types).map(|(&len, &dtype)| {
            let next = by_rank.iter_mut().enumerate().map(|(rank, rest)| {
                rest.next()
                    .filter(|values| values.len() == expected(len, rank))
            });
            let mismatch = || {
                Error::Communication(format!(
                    "ranks gave tensors of different lengths to `{}`",
                    self.operation
                ))
            };
            let combined = combine(next.collect::<Option<_>>().ok_or_else(mismatch)?);
            Ok(if dtype == DType::F32 {
                combined
            } else {
                combined.cast(dtype)
            })
        });
        combined.collect()
    }
}

fn sum(mut versions: Vec<Values>) -> Tensor<1> {
    let (cpu, rest) = (Cpu::best(), versions.split_off(versions.len().min(2)));
    // The first two commute, so the sum can go into whichever has no other owner.
    versions.sort_by_key(Values::is_unique);
    let mut sum = versions
        .pop()
        .unwrap_or_else(|| Values::of(host::flat(Vec::new())));
    match versions.pop() {
        Some(other) if sum.is_unique() => cpu.add_assign(sum.make_mut(), &other),
        Some(other) => sum = Values::of(host::flat(cpu.add(&sum, &other))),
        None => {}
    }
    rest.into_iter()
        .for_each(|version| cpu.add_assign(sum.make_mut(), &version));
    sum.into_tensor()
}

fn join(shares: Vec<Values>) -> Tensor<1> {
    host::flat(
        shares
            .iter()
            .map(|share| &**share)
            .collect::<Vec<_>>()
            .concat(),
    )
}

impl Pending for Started {
    fn wait(&mut self) -> Result<()> {
        if self.arrived.is_none() {
            self.arrived = Some(
                self.group
                    .read_from_all(Channel::Collective(self.number, 0), &self.operation)?,
            );
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        self.wait()?;
        let (arrived, group) = (self.arrived.take().unwrap_or_default(), &self.group);
        let share_of = |len, rank| balanced(len, group.size(), rank).len();
        if matches!(self.collective, Collective::AllGather(_)) {
            return self.combine(arrived, share_of, join);
        }
        let sums = self.combine(
            arrived,
            |len, _| {
                if self.is_divided {
                    share_of(len, group.rank)
                } else {
                    len
                }
            },
            sum,
        )?;
        if self.collective == Collective::ReduceScatter || !self.is_divided {
            return Ok(sums);
        }
        let second_round = Channel::Collective(self.number, 1);
        group.write_to_all(second_round, &self.operation, |_| of_tensors(sums.clone()))?;
        drop(sums);
        self.combine(
            group.read_from_all(second_round, &self.operation)?,
            share_of,
            join,
        )
    }
}
