//! A collective on several tensors, as one group of NCCL calls on flat buckets.

use ashloom_core::engine::GroupRank;
use ashloom_core::host;
use ashloom_core::kernels::gpu::{Buffer, Gpu};
use burn::Tensor;

use super::channel::{Call, Channel, Launched, Operation};
use crate::comm::communicator::{Collective, Pending};
use crate::comm::flat_bucket::FlatBucket;
use crate::error::Result;

/// A tensor of this many values is a bucket of its own, which needs no copy if the ranks divide it evenly.
const LARGE_VALUES: usize = 1 << 20;

/// Some of the collective's tensors, which travel together.
struct Bucket {
    /// Their places among the collective's tensors.
    members: Vec<usize>,
    layout: FlatBucket,
}

/// Each large tensor alone, and the small ones by type. Empty ones are left out.
fn into_buckets(tensors: &[Tensor<1>], lens: &[usize], ranks: usize) -> Vec<Bucket> {
    let mut buckets: Vec<Bucket> = Vec::new();
    for (member, &len) in lens.iter().enumerate().filter(|(_, len)| **len > 0) {
        let can_share = |bucket: &Bucket| {
            let first = bucket.members[0];
            len.max(lens[first]) < LARGE_VALUES && tensors[first].dtype() == tensors[member].dtype()
        };
        let bucket = match buckets.iter().position(can_share) {
            Some(at) => &mut buckets[at],
            None => buckets.push_mut(Bucket {
                members: Vec::new(),
                layout: FlatBucket {
                    lens: Vec::new(),
                    ranks,
                },
            }),
        };
        bucket.members.push(member);
        bucket.layout.lens.push(len);
    }
    buckets
}

fn call_for(
    collective: &Collective,
    layout: &FlatBucket,
    tensors: Vec<Tensor<1>>,
    gpu: &Gpu,
) -> Result<Call> {
    let dtype = tensors[0].dtype();
    Ok(match collective {
        Collective::AllReduce => Call::in_place(
            Operation::AllReduce,
            Buffer::writable(host::join(tensors, 0))?,
        ),
        Collective::ReduceScatter => Call {
            operation: Operation::ReduceScatter,
            input: Buffer::of(layout.pack_wholes(tensors))?,
            output: gpu.empty(layout.row_len(), dtype)?,
        },
        Collective::AllGather(_) => Call {
            operation: Operation::AllGather,
            input: Buffer::of(layout.pack_shares(tensors, gpu.device(), dtype))?,
            output: gpu.empty(layout.ranks * layout.row_len(), dtype)?,
        },
    })
}

/// A collective that is on NCCL's stream.
pub(super) struct Running {
    collective: Collective,
    rank: usize,
    buckets: Vec<Bucket>,
    /// `None` if all tensors are empty.
    launched: Option<Launched>,
    /// The empty tensors, which are their own results, and a place for each other result.
    results: Vec<Option<Tensor<1>>>,
}

impl Running {
    /// `lens` holds the whole length of each tensor.
    pub(super) fn start(
        channel: &Channel,
        gpu: &Gpu,
        place: GroupRank,
        collective: Collective,
        tensors: Vec<Tensor<1>>,
        lens: &[usize],
    ) -> Result<Self> {
        let buckets = into_buckets(&tensors, lens, place.size);
        let mut results: Vec<_> = tensors.into_iter().map(Some).collect();
        let mut calls = Vec::new();
        for bucket in &buckets {
            let tensors = bucket
                .members
                .iter()
                .filter_map(|&member| results[member].take())
                .collect();
            calls.push(call_for(&collective, &bucket.layout, tensors, gpu)?);
        }
        let launched = if calls.is_empty() {
            None
        } else {
            Some(channel.launch(collective.name(), calls)?)
        };
        Ok(Self {
            collective,
            rank: place.rank,
            buckets,
            launched,
            results,
        })
    }
}

impl Pending for Running {
    /// Only the device waits for other ranks.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        let Self {
            collective,
            rank,
            buckets,
            launched,
            mut results,
        } = *self;
        let outputs = launched.map(Launched::into_outputs).unwrap_or_default();
        for (Bucket { members, layout }, output) in buckets.into_iter().zip(outputs) {
            let tensors = match collective {
                Collective::AllReduce => layout.split(output.into_flat()),
                Collective::ReduceScatter => layout.unpack_shares(output.into_flat(), rank),
                Collective::AllGather(_) => layout.unpack_wholes(output.into_flat()),
            };
            for (member, tensor) in members.into_iter().zip(tensors) {
                results[member] = Some(tensor);
            }
        }
        Ok(results.into_iter().flatten().collect())
    }
}
