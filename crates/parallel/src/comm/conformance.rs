//! What every transport must do, checked on known values.

use ashloom_core::host::{self, Values};
use ashloom_store::balanced;
use burn::Tensor;
use burn::tensor::{DType, Device};

use super::{Collective, Communicator, Message};
use crate::{Error, Result};

/// Lengths shorter than the group, uneven, and long enough for every algorithm.
const LENS: [usize; 4] = [1, 7, 12, 5003];
/// A larger world tests its tensors in runs of this many ranks, which takes no longer than a small one.
const RUN: usize = 8;

/// Runs every operation of a transport on tensors of `device`, in `world` and in a subgroup. All ranks must call it.
pub fn self_test(world: &dyn Communicator, device: &Device) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let bytes_of = |rank: usize| vec![rank as u8; rank % 5];
    expect(
        "exchange",
        world.exchange("a self-test", bytes_of(rank))?,
        (0..size).map(bytes_of).collect(),
    )?;
    let run = rank / RUN * RUN..size.min((rank / RUN + 1) * RUN);
    let neighbours = world.subgroup("self-test", &run.collect::<Vec<_>>())?;
    let same_parity: Vec<_> = (neighbours.rank() % 2..neighbours.size())
        .step_by(2)
        .collect();
    for group in [neighbours.subgroup("parity", &same_parity)?, neighbours] {
        for dtype in [DType::F32, DType::BF16] {
            let on_device = |values| {
                host::send_to(
                    host::flat(values).cast(dtype),
                    if group.carries(device) {
                        device.clone()
                    } else {
                        Device::flex()
                    },
                )
            };
            collectives(&*group, on_device)?;
            messages(&*group, on_device)?;
        }
    }
    Ok(())
}

fn expect<T: PartialEq>(operation: &str, got: T, expected: T) -> Result<()> {
    if got == expected {
        return Ok(());
    }
    Err(Error::Communication(format!(
        "the transport's self-test got wrong values from `{operation}`; check the installation of MPI or NCCL, and the network"
    )))
}

fn contents(tensors: Vec<Tensor<1>>) -> Vec<(DType, Vec<f32>)> {
    tensors
        .into_iter()
        .map(|tensor| (tensor.dtype(), Values::of(tensor).to_vec()))
        .collect()
}

fn collectives(group: &dyn Communicator, tensor: impl Fn(Vec<f32>) -> Tensor<1>) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    // Small whole numbers, whose sums are exact in bf16 too.
    let times = |factor: usize, len: usize| -> Vec<f32> {
        (0..len).map(|at| (at % 7 * factor) as f32).collect()
    };
    let total = |len| times(size * (size + 1) / 2, len);
    let (own, totals) = (
        LENS.map(|len| tensor(times(rank + 1, len))),
        LENS.map(|len| tensor(total(len))),
    );
    let shares = LENS.map(|len| tensor(total(len)[balanced(len, size, rank)].to_vec()));

    // All three are under way at once.
    let cases = [
        (Collective::AllReduce, &own, &totals),
        (Collective::ReduceScatter, &own, &shares),
        (Collective::AllGather(LENS.into()), &shares, &totals),
    ];
    let started: Vec<_> = cases
        .iter()
        .map(|(collective, given, _)| group.start(collective.clone(), given.to_vec()))
        .collect();
    started
        .into_iter()
        .zip(cases)
        .try_for_each(|(pending, (collective, _, expected))| {
            expect(
                collective.name(),
                contents(pending?.finish()?),
                contents(expected.to_vec()),
            )
        })
}

fn messages(group: &dyn Communicator, tensor: impl Fn(Vec<f32>) -> Tensor<1>) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    group.connect_neighbours()?;
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let tensors =
        |from: usize, byte: u8| vec![tensor(vec![from as f32, byte.into()]), tensor(Vec::new())];
    let send = || {
        let mut messages = [(1, 10), (2, 20), (1, 11)].into_iter();
        messages.try_for_each(|(tag, byte)| {
            group.send(next, tag, Message::new(vec![byte], tensors(rank, byte)))
        })
    };
    // Where a send waits for its receive, the first rank sends first, and each other one after it has received.
    let sends_first = rank == 0 || !group.needs_ordered_messages();
    if sends_first {
        send()?;
    }
    let expected = [(2, 20), (1, 10), (1, 11)];
    let received = expected
        .iter()
        .map(|&(tag, _)| group.receive(previous, tag))
        .collect::<Result<Vec<_>>>()?;
    if !sends_first {
        send()?;
    }
    for (message, (_, byte)) in received.into_iter().zip(expected) {
        expect(
            "receive",
            (message.header, contents(message.tensors)),
            (vec![byte], contents(tensors(previous, byte))),
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RankFailure, launch};

    #[test]
    fn the_local_transport_conforms() {
        for ranks in [1, 2, 3, 4, 5, 19, 32] {
            launch(ranks, Some(1), |world| self_test(&*world, &Device::flex())).unwrap();
        }
    }

    fn failure_of(rank_two: impl Fn(&dyn Communicator) -> Result<()> + Sync) -> RankFailure<Error> {
        let work = |world: &dyn Communicator| world.exchange("training", Vec::new()).map(drop);
        launch(4, Some(1), |world| {
            if world.rank() == 2 {
                rank_two(&*world)
            } else {
                work(&*world)
            }
        })
        .unwrap_err()
    }

    #[test]
    fn a_rank_that_fails_or_panics_ends_all_and_is_named() {
        assert_eq!(
            failure_of(|_| Err(Error::Misuse("no disk".into()))).to_string(),
            "rank 2: no disk"
        );
        assert_eq!(
            failure_of(|_| panic!("a test's own panic")).to_string(),
            "rank 2: panicked: a test's own panic"
        );
    }

    #[test]
    fn ranks_that_make_different_calls_get_an_error_naming_both() {
        let message =
            failure_of(|world| world.exchange("saving", Vec::new()).map(drop)).to_string();
        assert!(
            message.contains("`training`") && message.contains("`saving`"),
            "{message}"
        );
        let message = failure_of(|world| world.receive(0, 9).map(drop)).to_string();
        assert!(
            message.contains("`training`") && message.contains("rank 2 waits for rank 0"),
            "{message}"
        );
        assert!(
            failure_of(|_| Ok(()))
                .to_string()
                .contains("rank 2 has ended")
        );
    }
}
