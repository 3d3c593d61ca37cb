//! Groups, and the choice of algorithm for each call.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ashloom_store::balanced;
use burn::Tensor;

use super::direct::Direct;
use super::endpoint::{Endpoint, MOST_DIRECT};
use super::relayed::Relayed;
use crate::comm::communicator::{Collective, Communicator, Message, Pending};
use crate::comm::transport::{Call, Lane, Membership, Transport, digest_of};
use crate::error::{Error, Result};
use crate::lock::lock;

pub(crate) struct HostCommunicator {
    endpoint: Arc<Endpoint>,
    /// How many collectives and exchanges this rank has started in the group.
    calls: AtomicU64,
    /// How many subgroups this rank has made, by the digest of their name and members.
    subgroups_made: Mutex<HashMap<u64, u64>>,
}

impl HostCommunicator {
    /// A group of all `size` ranks of `transport`. No other such group may have the same `name`.
    pub(crate) fn all(transport: Arc<dyn Transport>, name: &str, rank: usize, size: usize) -> Self {
        let group = Membership {
            key: digest_of(name),
            name: name.into(),
            members: (0..size).collect(),
            rank,
        };
        Self::new(transport, group)
    }

    fn new(transport: Arc<dyn Transport>, group: Membership) -> Self {
        let endpoint = Endpoint {
            transport,
            group: Arc::new(group),
        };
        Self {
            endpoint: Arc::new(endpoint),
            calls: AtomicU64::new(0),
            subgroups_made: Mutex::default(),
        }
    }

    fn next_number(&self) -> u64 {
        self.calls.fetch_add(1, Ordering::Relaxed)
    }

    /// Checks that an all-gather is given this rank's share of each tensor.
    fn check_shares(&self, call: &Call, shares: &[Tensor<1>]) -> Result<()> {
        let expected = call
            .lens
            .iter()
            .map(|&len| balanced(len, self.size(), self.rank()).len());
        let given = shares.iter().map(|share| share.dims()[0]);
        if given.eq(expected) {
            Ok(())
        } else {
            Err(call.mismatch())
        }
    }
}

impl Communicator for HostCommunicator {
    fn rank(&self) -> usize {
        self.endpoint.group.rank
    }

    fn size(&self) -> usize {
        self.endpoint.group.size()
    }

    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>> {
        let Some(rank) = members.iter().position(|&member| member == self.rank()) else {
            return Err(Error::Misuse(format!(
                "rank {} is not among {members:?}",
                self.rank()
            )));
        };
        let global_ranks = members
            .iter()
            .map(|&member| self.endpoint.global_rank_of(member));
        let global_ranks = global_ranks.collect::<Result<_>>()?;

        // Two engines on one world ask for the same subgroups, and must not get each other's
        // envelopes. All members have asked equally often, so they agree on the count.
        let request = digest_of((name, members));
        let mut subgroups_made = lock(&self.subgroups_made);
        let times_made = subgroups_made.entry(request).or_default();
        *times_made += 1;

        let parent = &self.endpoint.group;
        let group = Membership {
            key: digest_of((parent.key, request, *times_made)),
            name: format!("{}/{name}", parent.name),
            members: global_ranks,
            rank,
        };
        Ok(Arc::new(Self::new(self.endpoint.transport.clone(), group)))
    }

    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        let endpoint = self.endpoint.clone();
        let lens = collective.whole_lens(&tensors);
        let total_len: usize = lens.iter().sum();
        let call = Call {
            group: endpoint.group.clone(),
            number: self.next_number(),
            operation: format!(
                "{} of {total_len} values in {}",
                collective.name(),
                endpoint.group.name
            )
            .into(),
            collective,
            lens,
            dtypes: tensors.iter().map(Tensor::dtype).collect(),
        };
        if let Collective::AllGather(_) = call.collective {
            self.check_shares(&call, &tensors)?;
        }

        if let Some(native) = endpoint.transport.clone().native(&call) {
            native.start(call, tensors)
        } else if Relayed::suits(&endpoint, &call) {
            Ok(Box::new(Relayed::start(endpoint, call, tensors)))
        } else {
            Ok(Box::new(Direct::start(endpoint, call, tensors)?))
        }
    }

    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        self.endpoint
            .send(to, Lane::Tagged(tag), &"message".into(), message)
    }

    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        self.endpoint
            .receive(from, Lane::Tagged(tag), &"message".into())
    }

    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let number = self.next_number();
        let operation = operation.into();
        let own = Message::new(bytes, Vec::new());

        let messages = if self.size() > MOST_DIRECT {
            self.endpoint.relay(number, &operation, own)?
        } else {
            let lane = Lane::Collective { number, round: 0 };
            self.endpoint
                .send_to_all(lane, &operation, |_| own.clone())?;
            self.endpoint.receive_from_all(lane, &operation)?
        };
        Ok(messages.into_iter().map(|message| message.header).collect())
    }

    fn note_progress(&self) {
        self.endpoint
            .transport
            .note_progress(self.endpoint.group.global_rank());
    }

    fn failed_rank(&self) -> Option<usize> {
        self.endpoint.transport.failed_rank()
    }
}
