//! Collectives in which each rank sends an envelope to each.
//!
//! - Reduce-scatter: each rank is sent its share of every rank's tensors, and adds them.
//! - All-gather: each rank is sent every rank's shares, and joins them.
//! - All-reduce: a reduce-scatter and then an all-gather. If the tensors are small, each rank is
//!   instead sent all of them, and adds them itself.

use std::sync::Arc;

use ashloom_core::engine::Cpu;
use ashloom_core::host::{self, Values};
use ashloom_store::balanced;
use burn::Tensor;

use super::endpoint::Endpoint;
use crate::comm::communicator::{Collective, Message, Pending};
use crate::comm::transport::{Call, Lane};
use crate::error::Result;

/// From this many values on, ranks divide the work of an all-reduce.
const WORTH_DIVIDING: usize = 4096;

pub(super) struct Direct {
    endpoint: Arc<Endpoint>,
    call: Call,
    /// Whether each rank is sent only its share to add up.
    is_divided: bool,
    /// The first round's messages, by sender.
    arrived: Option<Vec<Message>>,
}

impl Direct {
    pub(super) fn start(
        endpoint: Arc<Endpoint>,
        call: Call,
        tensors: Vec<Tensor<1>>,
    ) -> Result<Self> {
        let size = call.group.size();
        let is_divided = match call.collective {
            Collective::ReduceScatter => true,
            Collective::AllGather(_) => false,
            // Two threads do better to add all values each than to meet twice.
            Collective::AllReduce if size <= 2 && endpoint.transport.shares_memory() => false,
            Collective::AllReduce => call.total_len() >= WORTH_DIVIDING,
        };
        let direct = Self {
            endpoint,
            call,
            is_divided,
            arrived: None,
        };

        direct.send_to_all(0, |to| {
            if !is_divided {
                return tensors.clone();
            }
            let share =
                |tensor: &Tensor<1>| host::window(tensor, balanced(tensor.dims()[0], size, to));
            tensors.iter().map(share).collect()
        })?;
        Ok(direct)
    }

    fn send_to_all(&self, round: u8, tensors_for: impl Fn(usize) -> Vec<Tensor<1>>) -> Result<()> {
        let lane = Lane::Collective {
            number: self.call.number,
            round,
        };
        let message_for = |to| Message::new(Vec::new(), tensors_for(to));
        self.endpoint
            .send_to_all(lane, &self.call.operation, message_for)
    }

    fn receive_from_all(&self, round: u8) -> Result<Vec<Message>> {
        let lane = Lane::Collective {
            number: self.call.number,
            round,
        };
        self.endpoint.receive_from_all(lane, &self.call.operation)
    }

    fn share_len(&self, whole_len: usize, rank: usize) -> usize {
        balanced(whole_len, self.call.group.size(), rank).len()
    }

    fn add(&self, messages: Vec<Message>) -> Result<Vec<Tensor<1>>> {
        let own_rank = self.call.group.rank;
        let expected_len = |whole_len, _| {
            if self.is_divided {
                self.share_len(whole_len, own_rank)
            } else {
                whole_len
            }
        };
        self.combine(messages, expected_len, sum_in_rank_order)
    }

    fn join(&self, messages: Vec<Message>) -> Result<Vec<Tensor<1>>> {
        self.combine(
            messages,
            |whole_len, sender| self.share_len(whole_len, sender),
            concatenate,
        )
    }

    /// Combines the ranks' versions of each tensor in turn, letting go of them as it goes.
    /// `expected_len` gives a version's length from the whole length and its sender.
    fn combine(
        &self,
        messages: Vec<Message>,
        expected_len: impl Fn(usize, usize) -> usize,
        combine: impl Fn(Vec<Values>) -> Tensor<1>,
    ) -> Result<Vec<Tensor<1>>> {
        let mut by_sender: Vec<_> = messages
            .into_iter()
            .map(|message| message.tensors.into_iter())
            .collect();
        let mut results = Vec::new();
        for (&whole_len, &dtype) in self.call.lens.iter().zip(&self.call.dtypes) {
            let mut versions = Vec::with_capacity(by_sender.len());
            for (sender, tensors) in by_sender.iter_mut().enumerate() {
                match tensors.next() {
                    Some(version) if version.dims() == [expected_len(whole_len, sender)] => {
                        versions.push(Values::of(version));
                    }
                    _ => return Err(self.call.mismatch()),
                }
            }
            results.push(host::cast(combine(versions), dtype));
        }
        Ok(results)
    }
}

impl Pending for Direct {
    fn wait(&mut self) -> Result<()> {
        if self.arrived.is_none() {
            self.arrived = Some(self.receive_from_all(0)?);
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        self.wait()?;
        let arrived = self.arrived.take().unwrap_or_default();
        match self.call.collective {
            Collective::AllGather(_) => self.join(arrived),
            Collective::AllReduce if self.is_divided => {
                let shares = self.add(arrived)?;
                self.send_to_all(1, move |_| shares.clone())?;
                self.join(self.receive_from_all(1)?)
            }
            Collective::AllReduce | Collective::ReduceScatter => self.add(arrived),
        }
    }
}

fn sum_in_rank_order(mut versions: Vec<Values>) -> Tensor<1> {
    // The first two commute, so the sum can go into whichever of them has no other owner.
    if versions.len() > 1 && !versions[0].is_unique() {
        versions.swap(0, 1);
    }

    let cpu = Cpu::best();
    let mut sum = versions.remove(0);
    for version in versions {
        if sum.is_unique() {
            cpu.add_assign(sum.make_mut(), &version);
        } else {
            sum = Values::of(host::flat(cpu.add(&sum, &version)));
        }
    }
    sum.into_tensor()
}

fn concatenate(shares: Vec<Values>) -> Tensor<1> {
    let slices: Vec<&[f32]> = shares.iter().map(|share| &**share).collect();
    host::flat(slices.concat())
}
