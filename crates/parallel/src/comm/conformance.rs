//! What every transport must do, checked on known values.

use ashloom_core::host::{self, Values};
use ashloom_store::balanced;
use burn::Tensor;
use burn::tensor::{DType, Device};

use super::communicator::{Collective, Communicator, Message};
use crate::error::{Error, Result};

/// Lengths shorter than the group, uneven, and long enough for every algorithm.
const LENS: [usize; 4] = [1, 7, 12, 5003];
/// Groups of up to this many neighbours try everything. Their sums are exact even in bf16.
const NEIGHBOURS: usize = 8;

/// Runs every operation of a transport on tensors of `device`, in `world` and in subgroups. All ranks
/// must call it.
pub fn self_test(world: &dyn Communicator, device: &Device) -> Result<()> {
    let rank = world.rank();
    let size = world.size();
    let bytes_of = |rank: usize| vec![rank as u8; rank % 5];
    let exchanged = world.exchange("a self-test", bytes_of(rank))?;
    expect("exchange", exchanged, (0..size).map(bytes_of).collect())?;

    let first = rank / NEIGHBOURS * NEIGHBOURS;
    let neighbours: Vec<_> = (first..size.min(first + NEIGHBOURS)).collect();
    let neighbours = world.subgroup("self-test", &neighbours)?;
    let same_parity: Vec<_> = (neighbours.rank() % 2..neighbours.size())
        .step_by(2)
        .collect();
    for group in [neighbours.subgroup("parity", &same_parity)?, neighbours] {
        for dtype in [DType::F32, DType::BF16] {
            let test = Test::new(&*group, device, dtype);
            test.collectives()?;
            test.messages()?;
        }
        Test::new(&*group, device, DType::F32).all_to_all()?;
    }

    // Neighbours are mostly on one machine, so only this shows that the network carries tensors.
    if size > NEIGHBOURS {
        let everyone: Vec<_> = (0..size).collect();
        let everyone = world.subgroup("self-test", &everyone)?;
        let test = Test::new(&*everyone, device, DType::F32);
        test.collectives()?;
        test.messages()?;
    }
    Ok(())
}

struct Test<'a> {
    group: &'a dyn Communicator,
    device: Device,
    dtype: DType,
}

impl<'a> Test<'a> {
    fn new(group: &'a dyn Communicator, device: &Device, dtype: DType) -> Self {
        let device = if group.carries(device) {
            device.clone()
        } else {
            Device::flex()
        };
        Self {
            group,
            device,
            dtype,
        }
    }

    fn tensor(&self, values: Vec<f32>) -> Tensor<1> {
        host::send_to(host::flat(values).cast(self.dtype), self.device.clone())
    }

    fn collectives(&self) -> Result<()> {
        let rank = self.group.rank();
        let size = self.group.size();
        // Each rank gives a multiple of one pattern of small whole numbers.
        let factor_of = |rank: usize| rank % NEIGHBOURS + 1;
        let pattern = |factor: usize, len: usize| (0..len).map(move |at| (at % 7 * factor) as f32);
        let total_factor = (0..size).map(factor_of).sum();

        let own = LENS.map(|len| self.tensor(pattern(factor_of(rank), len).collect()));
        let totals = LENS.map(|len| self.tensor(pattern(total_factor, len).collect()));
        let shares = LENS.map(|len| {
            let total: Vec<_> = pattern(total_factor, len).collect();
            self.tensor(total[balanced(len, size, rank)].to_vec())
        });

        // All three are under way at once.
        let mut started = Vec::new();
        for (collective, given, expected) in [
            (Collective::AllReduce, &own, &totals),
            (Collective::ReduceScatter, &own, &shares),
            (Collective::AllGather(LENS.into()), &shares, &totals),
        ] {
            let name = collective.name();
            started.push((
                name,
                self.group.start(collective, given.to_vec())?,
                expected,
            ));
        }
        for (name, pending, expected) in started {
            expect(name, contents(&pending.finish()?), contents(expected))?;
        }
        Ok(())
    }

    fn all_to_all(&self) -> Result<()> {
        let rank = self.group.rank();
        let peers = || 0..self.group.size();
        // Some pieces are empty, and each tells where it is from and for whom.
        let piece = |from: usize, to: usize| {
            self.tensor(vec![(NEIGHBOURS * from + to) as f32; (2 * from + to) % 3])
        };

        let outgoing = peers().map(|to| piece(rank, to)).collect();
        let expected: Vec<_> = peers().map(|from| piece(from, rank)).collect();
        let lens: Vec<_> = expected.iter().map(|piece| piece.dims()[0]).collect();
        let received = self.group.all_to_all(outgoing, &lens, &self.device)?;
        expect("all-to-all", contents(&received), contents(&expected))
    }

    /// Each rank sends to the next, in a ring. Tags are received in another order than they were sent.
    fn messages(&self) -> Result<()> {
        let group = self.group;
        let next = (group.rank() + 1) % group.size();
        let previous = (group.rank() + group.size() - 1) % group.size();
        group.connect_neighbours()?;

        let tensors = |from: usize, byte: u8| {
            vec![
                self.tensor(vec![from as f32, byte.into()]),
                self.tensor(Vec::new()),
            ]
        };
        let send_all = || -> Result<()> {
            for (tag, byte) in [(1, 10), (2, 20), (1, 11)] {
                group.send(
                    next,
                    tag,
                    Message::new(vec![byte], tensors(group.rank(), byte)),
                )?;
            }
            Ok(())
        };

        // Where a send waits for its receive, the first rank sends first, and each other one after
        // it has received.
        let sends_first = group.rank() == 0 || !group.needs_ordered_messages();
        if sends_first {
            send_all()?;
        }
        let mut received = Vec::new();
        for (tag, byte) in [(2, 20), (1, 10), (1, 11)] {
            received.push((group.receive(previous, tag)?, byte));
        }
        if !sends_first {
            send_all()?;
        }

        for (message, byte) in received {
            expect("receive", message.header, vec![byte])?;
            expect(
                "receive",
                contents(&message.tensors),
                contents(&tensors(previous, byte)),
            )?;
        }
        Ok(())
    }
}

fn expect<T: PartialEq>(operation: &str, got: T, expected: T) -> Result<()> {
    if got == expected {
        return Ok(());
    }
    Err(Error::Communication(format!(
        "the transport's self-test got wrong values from `{operation}`; check the installation of MPI or NCCL, and the network"
    )))
}

fn contents(tensors: &[Tensor<1>]) -> Vec<(DType, Vec<f32>)> {
    let of_tensor = |tensor: &Tensor<1>| (tensor.dtype(), Values::of(tensor.clone()).to_vec());
    tensors.iter().map(of_tensor).collect()
}
