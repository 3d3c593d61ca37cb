//! Collectives on a small bucket among many threads.
//!
//! An envelope from each rank to each, with a view of every tensor, would cost far more than the
//! values do. So each rank packs its bucket into one tensor, and the ranks relay handles to those in
//! doubling rounds. Then each reads what it needs straight from the others' memory.

use std::sync::Arc;

use ashloom_core::host::{self, Values};
use ashloom_store::balanced;
use burn::Tensor;

use super::endpoint::{Endpoint, MOST_DIRECT};
use crate::comm::communicator::{Collective, Message, Pending};
use crate::comm::transport::Call;
use crate::error::Result;

/// With more values than this for each rank, packing them costs more than envelopes do.
const MOST_VALUES_PER_RANK: usize = 16 << 10;

pub(super) struct Relayed {
    endpoint: Arc<Endpoint>,
    call: Call,
    /// This rank's packed bucket, until it has been relayed.
    own: Option<Vec<f32>>,
    /// Every rank's packed bucket, from then on.
    buckets: Vec<Values>,
}

impl Relayed {
    pub(super) fn suits(endpoint: &Endpoint, call: &Call) -> bool {
        let size = call.group.size();
        endpoint.transport.shares_memory()
            && size > MOST_DIRECT
            && call.total_len() <= size * MOST_VALUES_PER_RANK
    }

    pub(super) fn start(endpoint: Arc<Endpoint>, call: Call, tensors: Vec<Tensor<1>>) -> Self {
        let mut packed = Vec::new();
        for tensor in tensors {
            packed.extend_from_slice(&Values::of(tensor));
        }
        Self {
            endpoint,
            call,
            own: Some(packed),
            buckets: Vec::new(),
        }
    }

    /// Every rank's `packed` values, in rank order.
    fn relay(&self, packed: Vec<f32>) -> Result<Vec<Values>> {
        let digest = self.call.digest().to_le_bytes();
        let own = Message::new(digest.into(), vec![host::flat(packed)]);

        let mut buckets = Vec::new();
        for message in self
            .endpoint
            .relay(self.call.number, &self.call.operation, own)?
        {
            if message.header != digest {
                return Err(self.call.mismatch());
            }
            buckets.extend(message.tensors.into_iter().map(Values::of));
        }
        Ok(buckets)
    }

    /// This rank's share of the sum of each tensor, from buckets of whole tensors.
    fn add_shares(&self) -> Vec<Vec<f32>> {
        let group = &self.call.group;
        let mut shares = Vec::new();
        let mut start = 0;
        for &len in &self.call.lens {
            let share = balanced(len, group.size(), group.rank);
            let in_bucket = start + share.start..start + share.end;
            let mut sum = self.buckets[0][in_bucket.clone()].to_vec();
            for bucket in &self.buckets[1..] {
                for (sum, value) in sum.iter_mut().zip(&bucket[in_bucket.clone()]) {
                    *sum += value;
                }
            }
            shares.push(sum);
            start += len;
        }
        shares
    }

    /// Each whole tensor, from buckets of shares.
    fn join_shares(&self, buckets: &[Values]) -> Vec<Vec<f32>> {
        let mut wholes: Vec<_> = self
            .call
            .lens
            .iter()
            .map(|&len| Vec::with_capacity(len))
            .collect();
        for (rank, bucket) in buckets.iter().enumerate() {
            let mut rest = &bucket[..];
            for (whole, &len) in wholes.iter_mut().zip(&self.call.lens) {
                let (share, after) = rest.split_at(balanced(len, buckets.len(), rank).len());
                whole.extend_from_slice(share);
                rest = after;
            }
        }
        wholes
    }
}

impl Pending for Relayed {
    fn wait(&mut self) -> Result<()> {
        if let Some(own) = self.own.take() {
            self.buckets = self.relay(own)?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        self.wait()?;
        if self.buckets.is_empty() {
            // An earlier `wait` has failed.
            return Err(self.call.mismatch());
        }
        let results = match self.call.collective {
            Collective::ReduceScatter => self.add_shares(),
            Collective::AllGather(_) => self.join_shares(&self.buckets),
            Collective::AllReduce => {
                let shares = self.add_shares().concat();
                self.buckets.clear();
                self.join_shares(&self.relay(shares)?)
            }
        };
        let to_tensor = |(values, &dtype)| host::cast(host::flat(values), dtype);
        Ok(results
            .into_iter()
            .zip(&self.call.dtypes)
            .map(to_tensor)
            .collect())
    }
}
